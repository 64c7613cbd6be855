import os
import shutil
import uuid

import pytest
from checks.parts import block, eventually, mount, state_of, task
from machine import brief, make, run


@pytest.fixture
def daemon(tmp_path):
    """A program whose name is too long for the kernel, and awkward to parse."""
    path = tmp_path / f"{uuid.uuid4().hex[:8]}) Z (-long-daemon"
    path.symlink_to(shutil.which("sh"))
    return path


def outcome(check):
    [finding] = run(check)
    return finding.outcome


def test_a_real_process_until_it_is_a_zombie(daemon, spawn):
    check = make("process", name=daemon.name)
    assert outcome(check) == "fail"
    child = spawn(daemon, "-c", "read line", stdin=-1)
    assert outcome(check) == "pass"
    child.kill()
    eventually(lambda: state_of(child.pid) == "Z")
    assert brief(run(check)) == [f"fail service:{daemon.name} process-missing"]


def test_user_command_line_and_count_of_real_processes(daemon, spawn):
    for role in ("worker", "worker", "leader"):
        spawn(daemon, "-c", "read line", "--role", role, stdin=-1)
    name = str(daemon)
    assert outcome(make("process", name=name, user=str(os.geteuid()), min_count=3)) == "pass"
    assert outcome(make("process", name=name, user=str(os.geteuid() + 1))) == "fail"
    assert outcome(make("process", name=name, command_line="--role worker", min_count=2)) == "pass"
    [finding] = run(make("process", name=name, command_line="leader", min_count=2))
    assert finding.message.endswith("has 1 running with 'leader', expected 2")


def test_a_user_is_looked_up_on_the_host(machine):
    machine.write("/etc/passwd", "a-very-long-service-account:x:990:990::/:/bin/false\n")
    task(machine, 5, "munged", uid=990)
    assert brief(machine.run(make("process", name="munged", user="a-very-long-service-account"))) == [
        "pass service:munged"
    ]
    [finding] = machine.run(make("process", name="munged", user="root"))
    assert finding.message == "munged is not running as root"


def test_a_process_found_before_is_found_without_the_table(machine):
    check = make("process", name="slurmd", timeout="2s")
    task(machine, 5, "slurmd")
    task(machine, 6, "other")
    machine.run(check)
    block(machine, "/proc/6/stat")
    assert brief(machine.run(check)) == ["pass service:slurmd"]


def test_a_restarted_process_is_found_and_a_reused_id_is_not_it(machine):
    check = make("process", name="slurmd")
    task(machine, 5, "slurmd")
    machine.run(check)
    task(machine, 5, "other")
    assert brief(machine.run(check)) == ["fail service:slurmd process-missing"]
    task(machine, 6, "slurmd")
    assert brief(machine.run(check)) == ["pass service:slurmd"]


@pytest.mark.parametrize("option", ["hidepid=2", "hidepid=invisible"])
def test_hidepid_is_unknown_unless_we_see_through_it(machine, option):
    mount(machine, "/proc", "proc", "proc", f"rw,{option}")
    task(machine, 500, "bash", uid=1000)
    assert brief(machine.run(make("process", name="sshd"))) == ["unknown service:sshd"]
    task(machine, 1, "systemd")
    assert brief(machine.run(make("process", name="sshd"))) == ["fail service:sshd process-missing"]


def test_an_empty_table_is_unknown(machine):
    assert brief(machine.run(make("process", name="sshd"))) == ["unknown service:sshd"]

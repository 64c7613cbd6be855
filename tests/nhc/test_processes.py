import contextlib
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

from nodevet.host import ps_probes

UID = os.geteuid() or 4242
USERS = {"MAX_SYS_UID": "0", "NHC_AUTH_USERS": "root"}


@pytest.fixture
def add(machine):
    """Makes up a process of alice's."""
    machine.write("/proc/meminfo", "MemTotal: 1048576 kB\n")
    machine.write("/etc/passwd", f"alice:x:{UID}:1::/:/bin/sh\n")

    def process(pid, title, *, name="x", parent=0, seconds=0, mb=1, state="S", kernel=False):
        ticks, pages = os.sysconf("SC_CLK_TCK"), (mb << 20) // os.sysconf("SC_PAGE_SIZE")
        fields = f"{parent} 0 0 0 0 {kernel * 0x200000} 0 0 0 0 {seconds * ticks} 0 0 0 20 0 1 0"
        machine.write(f"/proc/{pid}/stat", f"{pid} ({name}) {state} {fields} {86300 * ticks} 0 0")
        machine.write(f"/proc/{pid}/statm", f"{2 * pages} {pages} 0")
        machine.write(f"/proc/{pid}/cmdline", title.replace(" ", "\0"))
        os.chown(machine.path(f"/proc/{pid}"), UID, -1)

    return process


@pytest.fixture
def orphan(machine, add):
    """A real process that is no child of ours, and the only one that the made-up host shows."""
    pid = int(subprocess.check_output(["sh", "-c", "sleep 60 >/dev/null & echo $!"]))
    handle = os.open(f"/proc/{pid}", os.O_RDONLY)
    show(machine, pid)
    yield pid
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        os.stat("stat", dir_fd=handle)  # fails once it has gone; conda's Python has no `pidfd_send_signal`
        os.kill(pid, signal.SIGKILL)
    os.close(handle)


def show(machine, pid):
    if not (own := machine.path("/proc/self")).is_symlink():
        own.rename(machine.path("/old-self"))
        own.symlink_to("/proc/self")
    machine.path(f"/proc/{pid}").symlink_to(f"/proc/{pid}")


def said(result):
    return [each.message.partition(":  ")[2] for each in result.failures] + result.unknowns


def program(folder, name, text):
    (path := Path(folder, name)).write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("service -u alice sshd", ""),
        ("service -m sshd: sshd", ""),
        ("service -d sshd: sshd", ""),
        ("service -k sshd", ""),
        ("service -f -m '/train.py$/' x", ""),
        ("service -u bob -d sshd ssh", "Service ssh (process sshd) owned by bob not running"),
        ("service -S munged", "Service munged (process munged) not running"),
        ("service -s python", "Service python (process python) running"),
        ("daemon python alice train", ""),
        ("daemon munged", "Process munged not running"),
        ("blacklist ''", ""),
        ("blacklist python '!root'", "Process python owned by !root running"),
        ("cpu 91", ""),
        ("cpu -k 90%", 'Process "python" (30) of alice using 90.0% CPU (limit 90%)'),
        ("mem -f 1g", 'Process "python train.py" (30) of alice using 1GB memory (RAM+swap) (limit 1GB)'),
        ("physmem -m '!python' 1%", ""),
        ("physmem 50%", 'Process "python" (30) of alice using 50.0% RAM (limit 50%)'),
        ("time 1m30s", 'Process "python" (30) of alice has consumed 1:30 of CPU time (limit 1m30s)'),
        ("kswapd 100 10", ""),
        ("kswapd 100 9", "kswapd1 has used 10s of CPU time, but kswapd0 only 1s (limit 9 times as much)"),
        ("loadavg 4 '' 2", ""),
        ("loadavg '' 2", "5-minute load average too high:  2 >= 2"),
    ],
)
def test_verdicts(nhc, add, machine, line, message):
    machine.write("/proc/loadavg", "3.99 2.50 1.00 1/1 1\n")
    add(3, "", name="kswapd0", kernel=True, seconds=1)
    add(4, "", name="kswapd1", kernel=True, seconds=10)
    add(10, "sshd: /usr/sbin/sshd -D [listener]")
    add(20, "", name="munged", state="Z")
    add(30, "python train.py", seconds=90, mb=512)
    assert said(nhc(f"check_ps_{line}", **USERS)) == [message] * bool(message)


@pytest.mark.parametrize("line", ["loadavg 3.5", "cpu -u alice 1", "service -0 nothing", "service -u 0 python"])
def test_what_nhc_passes_only_warns(nhc, add, machine, line):
    machine.write("/proc/loadavg", "3.99 2.50 1.00 1/1 1\n")
    add(30, "python", seconds=90)
    result = nhc(f"check_ps_{line}", MAX_SYS_UID=str(UID))
    assert result.warnings
    assert not said(result)


def test_all_offenders_are_counted_and_titles_stay_text(nhc, add):
    add(30, "a")
    add(31, "b\x1b[2J\nc")
    [failure] = nhc("check_ps_mem -a -f 1k", **USERS).failures
    assert failure.status == 2
    assert '"b?[2J c"' in failure.message


def test_stuck_command_lines_fail_no_other_check(nhc, add, machine):
    for pid in range(10, 30):
        add(pid, "", name="python")
        machine.path(f"/proc/{pid}/cmdline").unlink()
        os.mkfifo(machine.path(f"/proc/{pid}/cmdline"))
    add(40, "/sbin/slurmd -D")
    result = nhc("check_ps_daemon slurmd alice -D; check_ps_service python; check_ps_daemon 'python a.py'")
    assert not result.failures
    assert result.unknowns == ["check_ps_daemon:  the command line of python (10) cannot be read in time"]


def test_arrays_are_indexed_by_pid(nhc, add):
    add(30, "a '$(b)'", parent=7, seconds=61)
    result = nhc('nhc_ps_gather_data; p=${PS_PROCS[0]}; die 1 "x:  ${PS_ARGS[$p]} ${PS_USER[30]} ${PS_TIME[30]}"')
    assert said(result) == ["a '$(b)' alice 1:01"]


def test_a_service_is_started_only_if_allowed(nhc, add, tmp_path):
    add(1, "init")
    log = tmp_path / "log"
    service = program(tmp_path, "service", f'echo "$1 $2" >> {shlex.quote(str(log))}; [ $2 != status ]')
    assert said(nhc("check_ps_service -v -S a", NODEVET_SERVICE=service)) == ["Service a (process a) not running"]
    result = nhc("check_ps_service -v -S 'b;c'", acts=True, NODEVET_SERVICE=service)
    assert (result.failures, result.subject) == ([], "service:b;c")
    assert "status is bad" in said(nhc("check_ps_service -V -r d", acts=True, NODEVET_SERVICE=service))[0]
    assert log.read_text().splitlines() == ["b;c start", "d restart", "d status"]


def test_renicing(nhc, orphan):
    assert "reniced" not in said(nhc("check_ps_mem -A -r 19 1k"))[0]
    assert said(nhc("check_ps_mem -A -r 19 1k", acts=True))[0].endswith("; reniced to 19")
    assert os.getpriority(os.PRIO_PROCESS, orphan) == 19


def test_killing(nhc, orphan):
    assert not said(nhc("check_ps_service -V -k sleep", acts=True))
    assert not ps_probes.stat("/proc", orphan)


def test_a_later_holder_of_an_id_is_spared(orphan):
    assert ps_probes.act("/proc", orphan, time.clock_gettime(time.CLOCK_BOOTTIME) - 60, None) == "it has ended"
    assert ps_probes.stat("/proc", orphan)


def test_our_children_and_other_namespaces_are_spared(nhc, add, machine):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        add(child.pid, "cat")
        assert said(nhc("check_ps_service -k cat", acts=True))[0].endswith("it is in another PID namespace")
        machine.path(f"/proc/{child.pid}").rename(machine.path("/old-cat"))
        show(machine, child.pid)
        assert said(nhc("check_ps_service -k cat", acts=True))[0].endswith("this check depends on it")
        assert child.poll() is None


def test_users_without_a_job(nhc, add, tmp_path):
    add(30, "miner --fast")

    def run(squeue, words=""):
        path = program(tmp_path, "squeue", squeue)
        return nhc(f"check_ps_unauth_users {words}", acts=True, NHC_RM="slurm", SLURM_SQUEUE=path, **USERS)

    assert not said(run(f"echo {UID}"))
    assert said(run(f"echo {UID}0")) == ['alice\'s "miner" process is unauthorized. (PID 30)']
    assert not said(run("true", "-n bob,alice"))
    result = run("echo no controller >&2; exit 1", "kill die")
    assert (result.failures, result.warnings) == ([], [])
    assert result.unknowns[0].endswith("no controller")


def test_lineage(nhc, add):
    add(10, "slurmstepd: [7.batch]")
    add(11, "bash job", parent=10)
    add(12, "python", parent=11)
    assert not said(nhc("check_ps_userproc_lineage", NHC_RM="slurm", **USERS))
    add(13, "miner slurmstepd")
    assert said(nhc("check_ps_userproc_lineage", NHC_RM="slurm", **USERS)) == [
        'alice\'s "miner" process is rogue. (PID 13)'
    ]


def test_a_file_that_stays_open_gives_the_title_of_now(monkeypatch):
    monkeypatch.setattr(ps_probes, "_kept", kept := {})

    def title(pid):
        return ps_probes._command_line("/proc", pid, 10)

    script = "echo; read _; exec sh -c 'echo; read _' second"
    with subprocess.Popen(["sh", "-c", script, "first"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert title(child.pid).endswith(b"first\0")
        file = kept[child.pid]
        os.write(child.stdin.fileno(), b"\n")
        child.stdout.readline()
        assert title(child.pid).endswith(b"second\0")
        assert kept == {child.pid: file}
    # As if its id had gone to another process.
    kept[os.getpid()] = kept.pop(child.pid)
    assert title(os.getpid()) == Path("/proc/self/cmdline").read_bytes()[: ps_probes.MAX_TITLE]
    kept[1 << 30] = kept.pop(os.getpid())
    ps_probes.listing("/proc")
    assert not kept

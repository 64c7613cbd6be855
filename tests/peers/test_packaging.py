"""nodevet as users get it: installed outside the checkout, with no configuration, for root and for others."""

import json
import os
import shlex
import stat
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from agents import until
from peers.programs import CHECKOUT
from peers.sandbox import OWN_PROCESSES

SYSTEM_PYTHON = "/usr/bin/python3"  # other users may not be able to read the one that runs the tests
ROOT, USER, STRANGER = 0, 54321, 54322
USERS_FOLDER = f"/tmp/nodevet-{USER}"
from_the_wheel = pytest.mark.parametrize("venv", ["wheel"], indirect=True)


def repository(folder):
    """What is committed, in a repository of its own: if the checkout is shallow, pip's partial clone forks for ever."""
    (copy := folder / "repository").mkdir()
    files = subprocess.run(["git", "-C", CHECKOUT, "archive", "HEAD"], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", copy], input=files, check=True)
    git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.org"
    for words in (["init", "--quiet"], ["add", "--force", "."], ["commit", "--quiet", "--no-gpg-sign", "-m", "copy"]):
        subprocess.run([*git, *words], check=True)
    return copy


@pytest.fixture(scope="module")
def install():
    """Makes each kind of installation once, where everyone can read it and a private /tmp doesn't hide it."""

    def install(source):
        if not (venv := folder / source).exists():
            subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", venv], check=True)
            pip = [sys.executable, "-m", "pip", "--quiet", "--python", venv / "bin/python"]
            if source == "wheel":
                subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT], check=True)
            what = next(folder.glob("*.whl")) if source == "wheel" else f"git+{repository(folder).as_uri()}"
            subprocess.run([*pip, "install", what], check=True)
        return venv

    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        yield install


@pytest.fixture(params=["wheel", "git"])
def venv(request, install):
    return install(request.param)


class Node:
    """A host that has never had nodevet, and on which the checkout can't be seen."""

    def __init__(self, sandbox, venv):
        self.sandbox, self._nodevet = sandbox, venv / "bin/nodevet"
        for folder in filter(os.path.isdir, (CHECKOUT, "/run", "/var/lib", "/etc/nodevet")):
            sandbox.tmpfs(folder)
        sandbox.tmpfs("/tmp", "mode=1777")

    @staticmethod
    def become(user):
        return "setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "env", "-i", "PATH=/usr/bin:/bin"

    def run(self, user, *args):
        return self.sandbox.run(*self.become(user), self._nodevet, *args)

    def output(self, user, *args):
        return self.sandbox.output(*self.become(user), self._nodevet, *args)

    def output_alone(self, user, *args):
        """The command sees no other process. Other tests' daemons come and go, and `init` would list them."""
        return self.sandbox.output(*OWN_PROCESSES, *self.become(user), self._nodevet, *args)

    def serve(self, user, *command):
        agent = self.sandbox.start(*self.become(user), *(command or (self._nodevet, "serve")))
        until(lambda: agent.poll() is not None or self.run(user, "gate").returncode == 0, "the gate to open")
        assert agent.poll() is None
        return agent


@pytest.fixture
def node(sandbox, venv):
    return Node(sandbox, venv)


@pytest.mark.parametrize("user", [ROOT, USER])
def test_check_passes_with_no_configuration_and_with_that_of_init(node, user):
    def check(*args):
        verdict = json.loads(node.output_alone(user, "check", "--json", *args))
        assert verdict["state"] in ("healthy", "degraded")
        return {check["name"]: check["outcome"] for check in verdict["checks"]}

    assert check()["tasks"] != "unknown"  # it needs the probe child, which runs by path
    text = node.output_alone(user, "init")
    node.sandbox.path("/tmp/nodevet.toml").write_text(text)
    assert check("--config", "/tmp/nodevet.toml").keys() >= tomllib.loads(text)["checks"].keys()


def test_the_units_command_serves_root_and_everyone_else(node, venv):
    unit = dict(line.split("=", 1) for line in node.output(ROOT, "init", "--systemd").splitlines() if "=" in line)
    assert unit["ExecStart"].startswith(f"{venv}/")
    assert node.run(ROOT, "gate").returncode == 3
    agent = node.serve(ROOT, *shlex.split(unit["ExecStart"]))
    assert node.sandbox.path("/run/nodevet/agent.sock").is_socket()
    assert node.sandbox.path("/var/lib/nodevet/state.db").is_file()
    assert node.run(USER, "report", "not mine to say").returncode == 3
    assert node.run(USER, "gate").returncode == 0
    node.run(ROOT, "report", "the fan has stopped")
    assert node.run(USER, "gate").returncode == 1
    agent.terminate()
    assert agent.wait(15) == 0


@from_the_wheel
def test_a_users_agent_lives_in_a_private_folder_where_clients_find_it(node):
    node.serve(USER)
    folder = node.sandbox.path(USERS_FOLDER)
    assert (folder.stat().st_uid, stat.S_IMODE(folder.stat().st_mode)) == (USER, 0o700)
    assert (folder / "agent.sock").is_socket() and (folder / "state.db").is_file()
    assert json.loads(node.output(USER, "status", "--json"))["state"] in ("healthy", "degraded")
    assert node.run(STRANGER, "gate").returncode == 3
    node.run(USER, "report", "the fan has stopped")
    node.serve(ROOT)  # healthy, and second in line
    for command in ("gate", "status"):
        done = node.run(USER, command)
        assert done.returncode == 1 and "the fan has stopped" in done.stdout + done.stderr


@from_the_wheel
@pytest.mark.parametrize(
    "make", ["mkdir -m 777 {0}", "mkdir -m 777 {0}-real && ln -s {0}-real {0}"], ids=["folder", "link"]
)
def test_a_folder_that_another_user_made_is_refused(node, venv, make):
    node.sandbox.output(*node.become(STRANGER), "sh", "-c", make.format(USERS_FOLDER))
    done = node.run(USER, "serve")
    assert done.returncode == 2 and USERS_FOLDER in done.stderr
    assert not list(node.sandbox.path("/tmp").glob("nodevet-*/*"))
    socket = f"{USERS_FOLDER}/agent.sock"
    node.sandbox.start(*node.become(STRANGER), venv / "bin/nodevet", "serve", "--endpoint", socket)
    until(lambda: node.run(STRANGER, "gate", "--endpoint", socket).returncode == 0, "the other user's agent")
    assert [node.run(USER, command).returncode for command in ("gate", "status")] == [3, 3]


def test_the_example_plug_in_adds_a_kind(install, machine, tmp_path):
    """It is installed beside the wheel's environment, which other tests share."""
    pip = [sys.executable, "-m", "pip", "--quiet", "install", "--target", tmp_path / "site"]
    subprocess.run([*pip, CHECKOUT / "examples/plug-in"], check=True)
    (config := tmp_path / "nodevet.toml").write_text(
        '[agent]\ndefault_checks = false\n[checks.fans]\nkind = "fans"\nmin_rpm = 2000\nfail_after = 1\n'
    )

    def check():
        command = [install("wheel") / "bin/nodevet", "check", "--json", "--config", config, "--root", machine.root]
        verdict = json.loads(subprocess.run(command, env={"PYTHONPATH": tmp_path / "site"}, capture_output=True).stdout)
        return verdict["checks"][0]["outcome"], [(fault["subject"], fault["message"]) for fault in verdict["faults"]]

    assert check() == ("skip", [])
    machine.write("/sys/class/hwmon/hwmon0/fan1_input", "4200\n")
    assert check() == ("pass", [])
    machine.write("/sys/class/hwmon/hwmon0/fan2_input", "300\n")
    assert check() == ("fail", [("fan:hwmon0/fan2", "hwmon0/fan2 turns at 300 rpm, needs 2000")])

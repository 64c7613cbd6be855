"""What the benchmarks share: nodevet as a user installs it, its agent, and a figure."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
ENV = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None

    @property
    def missed(self):
        return self.at_most is not None and self.value > self.at_most

    def __str__(self):
        target = "" if self.at_most is None else f"target {self.at_most:g}: {'MISSED' if self.missed else 'met'}"
        return f"{self.name:<44}{self.value:>10.4g} {self.unit:<7}{target}".rstrip()


class Timing(NamedTuple):
    cpu_ms: float
    elapsed_ms: float


def time_command(command, env=ENV):
    """Runs a command that must succeed. Its CPU includes that of the children that it waited for."""
    began = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, env), 0)
    elapsed = time.perf_counter() - began
    if status:
        sys.exit(f"{' '.join(command)} failed")
    return Timing((usage.ru_utime + usage.ru_stime) * 1000, elapsed * 1000)


class Installation:
    """A wheel of a source tree, installed into a new virtual environment.

    It is not editable: an editable install slows every start of its Python, which would flatter a ratio.
    """

    def __init__(self, folder, source=CHECKOUT):
        self.folder = folder
        self.python, self.nodevet = (str(folder / "venv/bin" / name) for name in ("python", "nodevet"))
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self._pip("install", "--upgrade", "pip")
        self._pip("uninstall", "--yes", "setuptools")  # Python 3.11 adds it, and its start-up hook flatters too
        self._pip("wheel", "--no-deps", "--wheel-dir", folder, source)
        self._pip("install", *(f"{wheel}[all]" for wheel in folder.glob("*.whl")))
        self.pip_version = self._pip("--version").split()[1]

    def _pip(self, *args):
        done = subprocess.run([self.python, "-m", "pip", *args], env=ENV, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    @contextlib.contextmanager
    def agent(self, checks=""):
        """An agent with the default checks and these, that has just started."""
        agent = Agent(self.nodevet, Path(tempfile.mkdtemp(dir=self.folder)), checks)
        try:
            yield agent
        finally:
            agent.process.terminate()
            agent.process.wait(15)


class Agent:
    def __init__(self, nodevet, folder, checks):
        self._nodevet, self._log = nodevet, folder / "agent.log"
        self.socket, config = str(folder / "agent.sock"), folder / "nodevet.toml"
        config.write_text(f'[agent]\nendpoint = "{self.socket}"\nstate_dir = "{folder}/state"\n{checks}')
        config.chmod(0o644)
        with self._log.open("w") as log:
            self.process = subprocess.Popen([nodevet, "serve", "--config", config], env=ENV, stdout=log, stderr=log)

    def wait_until_work_may_start(self):
        deadline = time.monotonic() + 60
        while (gate := self._ask("gate")).returncode:
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(gate.stderr + self._log.read_text())
            time.sleep(0.2)

    def verdict(self):
        return json.loads(self._ask("status", "--json").stdout)

    def _ask(self, *args):
        command = [self._nodevet, *args, "--endpoint", self.socket]
        return subprocess.run(command, env=ENV, capture_output=True, text=True)

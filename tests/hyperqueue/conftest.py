"""A wrapper around a shell script that plays `hq`. The tests start the guards, as its worker would."""

import contextlib
import os
import signal
import subprocess

import pytest
from agents import NODEVET, Switch, until

HQ = r"""#!/bin/sh
cd "${0%/*}"
echo "$*" >> calls
case "$*" in
*"worker stop 7")
  [ -e stop-fails-once ] && rm stop-fails-once && exit 1
  [ -e stop-fails ] && exit 1
  [ -e deaf ] || touch stopped ;;
*"worker info 7") cat info 2>/dev/null ;;
*"worker start"*)
  [ -e no-server ] && printf '{\n  "error": "No online server found"\n}\n' && exit 1
  rm -f stopped
  trap 'touch crashed; [ -e stubborn ] || exit 0' TERM INT
  env > env.new && mv env.new env
  while [ -e nameless ]; do sleep 0.02; done
  printf '[\n  {\n    "allocation": {"id": "99"},\n    "id": 7\n  }\n]\n'
  until [ -e stopped ]; do sleep 0.02; done
  exit "$(cat stopped)0" ;;
esac
"""


class Node:
    def __init__(self, folder):
        self.folder, self.health, self.hq = folder, Switch(folder, "health"), folder / "hq"
        self.hq.write_text(HQ)
        self.hq.chmod(0o755)
        self.flag("calls", "log")
        self.program = NODEVET
        self._processes = []

    def flag(self, *names):
        for name in names:
            (self.folder / name).touch()

    def has(self, name):
        return (self.folder / name).exists()

    def start(self, *options, agent=None, script=True, wait=True):
        options += ("--health-check", self.health.script) if script else ()
        endpoint = agent.socket if agent else self.folder / "no-agent"
        with (self.folder / "log").open("a") as log:
            self.wrapper = self._spawn(
                "worker", "--endpoint", endpoint, "--every=1h", *options, self.hq, "worker", "start", stderr=log
            )
        if wait:
            self.says("worker 7 has joined")
        return self

    def guard(self, script, *options, **env):
        """Each variable is one of the task's."""
        env = {**self.env, "HQ_JOB_ID": "1", "HQ_TASK_ID": "0", **env}
        return self._spawn("guard", *options, "--", "sh", "-c", script, env=env, stderr=subprocess.PIPE)

    def running(self, name, then="", *options, **env):
        """A task that has started, and goes on once the flag of its name is set."""
        script = f"touch {name}.began; until [ -e {name} ]; do sleep 0.02; done; {then}"
        task = self.guard(script, *options, HQ_TASK_ID=name, **env)
        until(lambda: self.has(f"{name}.began"), "the task to start")
        return task

    def _spawn(self, *args, **options):
        command = [*self.program, "hq", *map(str, args)]
        self._processes.append(subprocess.Popen(command, cwd=self.folder, text=True, process_group=0, **options))
        return self._processes[-1]

    @property
    def env(self):
        return dict(line.split("=", 1) for line in (self.folder / "env").read_text().splitlines() if "=" in line)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def stops(self):
        return (self.folder / "calls").read_text().count("worker stop")

    def says(self, text, times=1):
        until(lambda: self.log.count(text) >= times, repr(text))

    def close(self):
        self.flag("stopped")
        for process in self._processes:
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGTERM)
            process.communicate(timeout=30)
        assert "Traceback" not in self.log, self.log


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("HQ_SERVER_DIR", str(tmp_path))
    node = Node(tmp_path)
    yield node
    node.close()

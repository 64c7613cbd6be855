"""Real agents in processes of their own, and the real command line."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from nodevet.api.client import Client, Unreachable

NODEVET = [str(Path(sys.executable).with_name("nodevet"))]
READY = "listening on "


def patched(code):
    """A prefix for nodevet's command, which runs this code first."""
    return sys.executable, "-c", f"{code}\nimport sys; del sys.argv[0]; from nodevet import cli; sys.exit(cli.main())"


# `NODEVET`, but it waits long enough for an agent's restart on a busy machine.
PATIENT = [*patched("from nodevet.jobs import answers; answers.RESTART = 60"), *NODEVET]
# On a busy machine the agent stalls, and then calls a timeout `unknown`. With this prefix, each timeout is a hang.
NEVER_STALLED = patched("import nodevet.checks.attempt as attempt; attempt.STALLED = float('inf')")
# Code for `patched`. A busy hub can take longer than a node waits for its word on the cap.
LONG_CAP_QUESTION = "from nodevet.policy import cap; cap.ASK_FOR = 10"


def until(condition, what="", timeout=30):
    """Waits for the condition to give something true, and returns that."""
    began = asked = time.monotonic()
    while not (result := condition()):
        cost, waited = time.monotonic() - asked, time.monotonic() - began
        assert waited < timeout, f"waited {timeout}s for {what or 'a condition'}"
        # A condition that starts a program would otherwise take half a core from what it waits for.
        time.sleep(max(0.02, min(8 * cost, waited / 10, 0.25)))
        asked = time.monotonic()
    return result


def nodevet(*args, **options):
    return subprocess.run([*NODEVET, *map(str, args)], capture_output=True, text=True, timeout=90, **options)


def start_guard(agent, script, *options, program=NODEVET):
    """The guard, once its job has printed a line."""
    command = [*program, "run", "--endpoint", agent.socket, *options, "--", "sh", "-c", script]
    guard = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    guard.first_line = guard.stdout.readline().strip()
    return guard


def toml(tables):
    return "".join(
        f"[{name}]\n" + "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in values.items())
        for name, values in tables.items()
    )


class Switch:
    """A script check that a test can break, mend and hang, and that counts its runs."""

    def __init__(self, folder, name):
        self.script, self._body, self._runs = (folder / f"{name}.{end}" for end in ("sh", "body", "runs"))
        self.script.write_text(f"#!/bin/sh\necho run >> {self._runs}\n. {self._body}\n")
        self.script.chmod(0o755)
        self._runs.touch()
        self.mend()

    def does(self, body):
        draft = self._body.with_suffix(".new")
        draft.write_text(f"{body}\n")
        draft.replace(self._body)

    def mend(self):
        self.does("exit 0")

    def fail(self, message="it is broken"):
        self.does(f"echo '{message}'; exit 1")

    def finds(self, *findings, once=False):
        self.does(f"cat <<'END'\n{json.dumps(findings)}\nEND" + (f"\necho > {self._body}" if once else ""))

    @property
    def runs(self):
        return len(self._runs.read_text().splitlines())


class Agent:
    """Set `options`, `checks` and `tables`, then `start()`. Checks run only on request unless given `every`."""

    def __init__(self, folder):
        self.folder = folder
        self.socket = folder / "agent.sock"
        self.state_dir = folder / "state"
        self.config = folder / "nodevet.toml"
        self.options = {"node": "gpu017", "endpoint": self.socket, "state_dir": self.state_dir}
        self.options |= {"default_checks": False, "boot_grace": "0s"}
        self.checks = {}
        self.tables = {}
        self.env = {}
        self.process = None
        self.client = Client(self.socket)

    def check(self, name, kind, **options):
        self.checks[name] = {"kind": kind, "every": "1h", "fail_after": 1, "recover_after": 1, **options}

    def switch(self, name="probe", **options):
        switch = Switch(self.folder, name)
        self.check(name, "script", command=[switch.script], **options)
        return switch

    def write(self):
        checks = {f"checks.{name}": options for name, options in self.checks.items()}
        self.config.write_text(toml({"agent": self.options, **self.tables, **checks}))
        return self.config

    def start(self, *, settled=True, prefix=()):
        """With `settled`, also waits until the node is no longer pending."""
        earlier = self.log.count(READY)
        with (self.folder / "agent.log").open("a") as log:
            command = [*prefix, *NODEVET, "serve", "--config", self.write()]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **self.env})
        # It answers a moment before its `started` event is stored.
        until(lambda: self._answers() and self.log.count(READY) > earlier, "the agent to answer")
        if settled:
            until(lambda: not self.verdict().waiting_for, "the first pass")
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.verdict()
        except Unreachable:
            return None

    def reload(self, *, write=True):
        """Returns the event that tells how it went."""
        before = len(self.events("reloaded", "reload-failed"))
        if write:
            self.write()
        self.process.send_signal(signal.SIGHUP)
        return until(lambda: self.events("reloaded", "reload-failed")[before:], "the reload")[0]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(15)

    def close(self):
        self.client.close()
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            try:
                self.stop()
            finally:
                self.process.kill()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        log = self.folder / "agent.log"
        return log.read_text() if log.exists() else ""

    def verdict(self):
        return self.client.verdict()

    def becomes(self, state):
        return until(lambda: (verdict := self.verdict()).state == state and verdict, f"the state {state}")

    def events(self, *words):
        """The history; with `words`, only events of those types or codes."""
        return [event for event in self.client.history() if not words or {event.type, event.code} & set(words)]

    def cli(self, command, *args, **options):
        return nodevet(command, "--endpoint", self.socket, *args, **options)

    def children(self):
        tasks = Path(f"/proc/{self.process.pid}/task")
        return [int(pid) for pid in (tasks / str(self.process.pid) / "children").read_text().split()]

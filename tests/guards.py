"""Guarded jobs that only one agent can see, and commands that wait for them."""

import contextlib
import subprocess

from agents import NODEVET, until
from machine import Machine


def own_process_table(agent):
    """Gives the agent a /proc without the guards that other tests are running on this machine."""
    agent.machine = Machine(agent.folder / "root")
    agent.machine.write("/proc/1/stat", "1 (init) S" + " 0" * 30)
    agent.options["root"] = agent.machine.root


class Background:
    """A nodevet command that goes on beside the test."""

    def __init__(self, folder, name, *args):
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen([*NODEVET, *map(str, args)], stdout=out, stderr=err)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def says(self, words):
        """Waits until that is its last word, and checks that it still runs."""
        until(lambda: words in self.stderr.strip().rpartition("\n")[2] or self.process.poll() is not None, words, 60)
        assert self.process.poll() is None, self.stdout + self.stderr

    def status(self):
        return self.process.wait(60)

    def close(self):
        self.process.kill()
        self.process.wait()


class Commands(contextlib.ExitStack):
    """Starts commands, and ends those that are left."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._count = folder, 0

    def start(self, *args):
        self._count += 1
        return self.enter_context(contextlib.closing(Background(self._folder, self._count, *args)))

    def job(self, agent, guard=None):
        """A job that has begun, and that runs until its `end()`. The agent must have its `own_process_table`."""
        flag = self._folder / f"job-{self._count}"
        script = f"touch {flag}; while [ -e {flag} ]; do sleep 0.05; done"
        job = self.start(*(guard or ("run", "--endpoint", agent.socket)), "--", "sh", "-c", script)
        until(flag.exists, "the job to begin")
        agent.machine.path(f"/proc/{job.process.pid}").symlink_to(f"/proc/{job.process.pid}")
        job.end = flag.unlink
        return job

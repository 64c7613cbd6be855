"""Private namespaces, so that no peer reaches the network, and no mount or daemon outlives its test."""

import os
import subprocess
from pathlib import Path

NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true", "DO_NOT_TRACK": "1"}
_SHARED = ("--net", "--mount", "--uts", "--ipc")
# Ending this ends every descendant. The shell keeps the program from being process 1, which ignores signals.
OWN_PROCESSES = ("unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit $?', "sh")


class Sandbox:
    """A host with only loopback and its own mounts. A command after `prefix` runs there, as the same process."""

    def __init__(self):
        script = "ip link set lo up && hostname localhost && echo ready && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", *_SHARED, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._processes = [self._holder]
        assert self._holder.stdout.readline() == b"ready\n", "cannot make namespaces"
        self.prefix = ("nsenter", f"--target={self._holder.pid}", *_SHARED)

    def start(self, *command, env=None, **options):
        """The process is killed when the sandbox closes. Put `OWN_PROCESSES` before one that has children."""
        env = {**os.environ, **NO_TELEMETRY, **(env or {})}
        self._processes.append(subprocess.Popen([*self.prefix, *map(str, command)], env=env, text=True, **options))
        return self._processes[-1]

    def run(self, *command, input="", timeout=90, **options):
        process = self.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        stdout, stderr = process.communicate(input, timeout)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def output(self, *command, **options):
        """What a command that must succeed prints."""
        done = self.run(*command, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def tmpfs(self, folder, options="mode=755"):
        self.output("mount", "--no-mtab", "-t", "tmpfs", "-o", options, "tmpfs", folder)

    def path(self, path):
        """The way from outside to a path inside."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def is_mounted(self, folder):
        """Reads only the table, so it is safe on a mount that hangs."""
        return f" {folder} " in Path(f"/proc/{self._holder.pid}/mountinfo").read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:  # all first: one may be stuck until another has gone
            process.kill()
        for process in self._processes:
            process.wait(30)
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()

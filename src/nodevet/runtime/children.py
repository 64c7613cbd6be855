"""Child processes that may never end, and that the agent therefore never waits for without a limit."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import weakref
from collections.abc import Mapping, Sequence

from nodevet.runtime.threads import start_thread

DYING = 0.25  # seconds that a killed child gets to go


class Hung(Exception):
    """The thing asked did not answer by the deadline."""


class Child:
    """A process in a group of its own. Nothing in the group outlives it.

    asyncio's own subprocesses won't do: they wait for pipes that a detached grandchild may hold for ever.
    """

    def __init__(self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, stdin: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self.started = self._loop.time()
        theirs, self._lifeline = os.pipe()
        try:
            self._start(argv, env, stdin, theirs)
        except BaseException:
            os.close(self._lifeline)
            raise
        finally:
            os.close(theirs)

    def _start(self, argv: Sequence[str], env: Mapping[str, str] | None, stdin: bool, lifeline: int) -> None:
        self._process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE if stdin else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            cwd="/",
            env=env,
            start_new_session=True,
            pass_fds=[lifeline],
            preexec_fn=_unblock if signal.pthread_sigmask(signal.SIG_BLOCK, ()) else None,
        )
        _die_with_pipe(lifeline, self._process.pid)
        assert self._process.stdout and self._process.stderr
        self.pid = self._process.pid
        self.stdin = self._process.stdin
        self.stdout = self._process.stdout.fileno()
        self.stderr = self._process.stderr.fileno()
        self.status: asyncio.Future[int] = self._loop.create_future()
        self._closed = False
        self._terminating = False
        os.set_blocking(self.stdout, False)
        os.set_blocking(self.stderr, False)
        try:
            pidfd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):  # before Linux 5.3
            start_thread(self._await_exit)
        else:
            self._close_pidfd = weakref.finalize(self, os.close, pidfd)  # also if the loop closes first
            self._loop.add_reader(pidfd, self._exited, pidfd)

    def _exited(self, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
        self._close_pidfd()
        self._reap()

    def _await_exit(self) -> None:
        # WNOWAIT leaves a zombie, so that the id can't be reused before the group has been killed.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._reap)

    def _reap(self) -> None:
        if not self._terminating:  # a wrapper script dies at once, while the tool that it started is still cancelling
            self._signal_group(signal.SIGKILL)
        self.status.set_result(self._process.wait())

    def _signal_group(self, number: int) -> bool:
        """Returns whether the group has any process left."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
            return True
        return False

    async def terminate(self, grace: float) -> None:
        """Sends the group SIGTERM if it still runs, and kills what is left of it after `grace` seconds."""
        if not grace or self.status.done():
            return
        self._terminating = True
        deadline, alive = self._loop.time() + grace, self._signal_group(signal.SIGTERM)
        try:
            while alive and self._loop.time() < deadline:
                await asyncio.sleep(0.02)
                alive = self._signal_group(0)
        finally:
            if alive:
                self._signal_group(signal.SIGKILL)

    def close(self) -> None:
        """Kills the group and lets go of it, dead or not."""
        if self._closed:
            return
        self._closed = True
        if not self.status.done():
            self._signal_group(signal.SIGKILL)
        os.close(self._lifeline)
        self._loop.remove_reader(self.stdout)
        self._loop.remove_reader(self.stderr)
        for pipe in (self._process.stdin, self._process.stdout, self._process.stderr):
            if pipe:
                pipe.close()


def _unblock() -> None:
    """A job's guard blocks the signals that it passes on, which a script must not inherit."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _die_with_pipe(read_end: int, group: int) -> None:
    """When our end of this pipe closes, even by kill -9, the kernel kills the group."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


async def readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)

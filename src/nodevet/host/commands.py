"""Runs a program under a deadline, and keeps a bounded part of its output."""

import asyncio
import contextlib
import errno
import os
import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodevet.host.subject_locks import SubjectLocks
from nodevet.runtime.children import Child, Hung
from nodevet.runtime.text import decode_text

MAX_OUTPUT = 64 * 1024
NO_FORK = "could not start a process, for lack of memory or of process ids"
# Starting a program on a hung mount would block the agent, so a local shell makes the exec call for us.
_ENTER = 'cd "$1" 2>/dev/null || { echo "$0: its folder cannot be entered" >&2; exit 126; }'
# It first waits for a line, which comes once the group is set to die with us.
_LAUNCHER = ("/bin/sh", "-c", f'read -r nodevet_go || exit; {_ENTER}; shift; exec "$@" </dev/null', "nodevet-exec")
_NO_RESOURCES = r"(Resource temporarily unavailable|Cannot allocate memory|Out of (memory|space))"
# These are compiled when first used, which `nodevet nhc` never does.
# As shells and their tools say it: `NAME: [LINE: ]WHAT`. A line quoted from a log has more before it.
_NO_FORK = (
    r"(?m)^([^:\n]+: ?)?((line )?\d+: )?"
    r"([Cc]an(not|'t) v?fork\b.*|v?fork( system call)?( failed)?: (?!retry).*)$"
)
_FORK_RETRY = r"\bfork: retry: "  # bash tries again for 15 s
_PYTHON_NO_FORK = rf"\w+Error: \[Errno 1[12]\] {_NO_RESOURCES}.*|RuntimeError: can't start new thread"
_PYTHON_CHILD_KILLED = r"subprocess\.CalledProcessError: .* died with <Signals\.\w+: (\d+)>\."


class Completed(NamedTuple):
    """The exit status and the output of a program."""

    status: int  # negative: the signal that ended it
    stdout: str
    stderr: str
    is_cut: bool = False  # there may have been more of stdout

    def find_interruption(self) -> str | None:
        """What kept the program from doing its work, if anything did. Its status then says nothing of its subject."""
        if self.status < 0:
            return f"was ended by signal {-self.status}"
        if number := self._childs_signal():
            return f"ran a program that was ended by signal {number}"
        last = _last_line(self.stderr)
        if (
            re.search(_NO_FORK, self.stderr)
            or (self.status == 126 and re.search(f": {_NO_RESOURCES}$", last))  # the fork worked, and the exec didn't
            or (self.status and re.fullmatch(_PYTHON_NO_FORK, last))
            or (self.status and re.search(_FORK_RETRY, last) and not self.stdout.strip())
            # dash and bash end with these, and the script may have joined its streams.
            or (self.status in (2, 254) and not last and re.match(_NO_FORK, _last_line(self.stdout)))
        ):
            return NO_FORK
        return None

    def _childs_signal(self) -> int:
        if 128 < self.status <= 128 + signal.SIGRTMAX:  # as a shell passes it on
            return self.status - 128
        if 256 - self.status in (signal.SIGKILL, signal.SIGTERM):  # as `sys.exit(child.returncode)` does
            return 256 - self.status
        died = re.fullmatch(_PYTHON_CHILD_KILLED, _last_line(self.stderr)) if self.status else None
        return int(died[1]) if died else 0


class DeadlineMissed(Hung):
    """A program was still running at the deadline."""

    def __init__(self, output: Completed) -> None:
        super().__init__("")
        self.output = output

    def find_interruption(self) -> str | None:
        """What kept the program from doing its work, if it was only waiting to be able to fork."""
        return NO_FORK if re.search(_FORK_RETRY, _last_line(self.output.stderr or self.output.stdout)) else None


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


async def run(
    locks: SubjectLocks,
    subject: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    deadline: float,
    folder: str = "/",
    keep: int = MAX_OUTPUT,
    term_grace: float = 0.0,
) -> Completed:
    """Runs a program. Raises `Hung` at the deadline, and `OSError` if the program can't be started."""
    output = None
    try:
        async with locks.take(subject, deadline):
            child = Child([*_LAUNCHER, folder, *argv], env={**os.environ, **env}, stdin=True)
            assert child.stdin
            with contextlib.suppress(BrokenPipeError), child.stdin:
                child.stdin.write(b"\n")
            stdout, stderr = _Capture(child.stdout, keep), _Capture(child.stderr, MAX_OUTPUT)
            try:
                status = await asyncio.shield(child.status)
            finally:
                try:
                    await child.terminate(term_grace)
                finally:
                    output = stdout.close(), stderr.close(), stdout.is_full
                    locks.abandon(subject, child)
    except Hung:
        if output:
            raise DeadlineMissed(Completed(-signal.SIGKILL, *output)) from None
        raise
    done = Completed(status, *output)
    if status > 0 and done.stderr.startswith(_LAUNCHER[-1]):
        why = done.stderr.rpartition(": ")[2].strip()
        if re.fullmatch(_NO_RESOURCES, why):  # no fault of the program's
            raise ChildProcessError(errno.ECHILD, why)
        raise OSError(errno.ENOEXEC, why, argv[0])
    return done


class _Capture:
    def __init__(self, pipe: int, keep: int) -> None:
        self._keep = keep
        self._pipe = pipe
        self._data = bytearray()
        self._loop = asyncio.get_running_loop()
        self._pause = self._loop.call_soon(self._loop.add_reader, pipe, self._read)

    @property
    def is_full(self) -> bool:
        return len(self._data) == self._keep

    def _read(self) -> None:
        try:
            chunk = os.read(self._pipe, MAX_OUTPUT)
        except BlockingIOError:
            return
        self._data += chunk[: self._keep - len(self._data)]
        if not chunk or self.is_full:
            self._loop.remove_reader(self._pipe)
            if chunk:  # the rest is thrown away, slowly enough to cost little
                self._pause = self._loop.call_later(0.001, self._loop.add_reader, self._pipe, self._read)

    def close(self) -> str:
        self._pause.cancel()
        self._read()
        self._pause.cancel()
        return decode_text(bytes(self._data), "replace")

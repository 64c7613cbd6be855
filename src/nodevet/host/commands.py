"""Runs a program under a deadline, and keeps a bounded part of its output."""

import asyncio
import errno
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nodevet.host.children import Child, Turns

MAX_OUTPUT = 64 * 1024
# Starting a program on a hung mount would block the agent, so a local shell makes the exec call for us.
_LAUNCHER = ("/bin/sh", "-c", 'cd "$1" || exit 126; shift; exec "$@"', "nodevet-exec")


@dataclass(frozen=True)
class Completed:
    status: int  # negative: the signal that ended it
    stdout: str
    stderr: str
    is_cut: bool = False  # there may have been more of stdout


async def run(
    turns: Turns,
    subject: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    deadline: float,
    folder: str = "/",
    keep: int = MAX_OUTPUT,
) -> Completed:
    """Raises `Hung` at the deadline, and `OSError` if the program can't be started."""
    async with turns.take(subject, deadline):
        child = Child([*_LAUNCHER, folder, *argv], env={**os.environ, **env}, stdin=False)
        stdout, stderr = _Capture(child.stdout, keep), _Capture(child.stderr, MAX_OUTPUT)
        try:
            status = await asyncio.shield(child.status)
        finally:
            texts = stdout.close(), stderr.close()
            turns.abandon(subject, child)
    done = Completed(status, *texts, stdout.is_full)
    if status in (126, 127) and done.stderr.startswith(_LAUNCHER[-1]):
        raise OSError(errno.ENOEXEC, done.stderr.rpartition(": ")[2].strip(), argv[0])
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
        return self._data.decode("utf-8-sig", "replace")

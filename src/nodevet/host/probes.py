"""The agent's side of the probe children. One child serves everything, until something hangs."""

import asyncio
import errno
import marshal
import os
import sys
from pathlib import Path
from typing import Any

from nodevet.host.children import Child, Turns, readable

PATIENCE = 0.2  # seconds to wait for a busy child before starting another
PROTOCOL = "1"  # raise it, here and in the child, when the framing or a function changes
_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("probe_child.py")), PROTOCOL)


class Probes:
    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._idle: asyncio.Queue[Child] = asyncio.Queue()
        self._children: set[Child] = set()
        self._calls = 0

    async def call(self, subject: str, deadline: float, function: str, arguments: tuple[Any, ...]) -> Any:
        """Raises `Hung` at the deadline, or the `OSError` that the function raised."""
        async with self._turns.take(subject, deadline):
            self._calls += 1
            try:
                code, result, filename = await self._ask(subject, deadline, marshal.dumps((function, arguments)))
            finally:
                self._calls -= 1
                while not self._calls and self._idle.qsize() > 1:
                    self._dismiss(self._idle.get_nowait())
        if code:
            raise OSError(code, result, filename)
        return result

    async def _ask(self, subject: str, deadline: float, request: bytes) -> Any:
        child = await self._hire(deadline)
        try:
            assert child.stdin
            child.stdin.write(len(request).to_bytes(4) + request)
            reply = await _receive(child.stdout, int.from_bytes(await _receive(child.stdout, 4)))
        except BaseException:
            self._children.discard(child)
            self._turns.abandon(subject, child)
            raise
        self._idle.put_nowait(child)
        return marshal.loads(reply)

    async def _hire(self, deadline: float) -> Child:
        now = asyncio.get_running_loop().time()
        try:
            async with asyncio.timeout(min(PATIENCE, (deadline - now) / 4)):
                while self._children:
                    child = await self._idle.get()
                    if not child.status.done():
                        return child
                    self._dismiss(child)
        except TimeoutError:
            pass
        try:
            child = Child(_COMMAND, stdin=True)
        except OSError as error:  # must not pass for an answer about the thing probed
            raise ChildProcessError(errno.ECHILD, f"cannot start the probe child: {error.strerror}") from None
        self._children.add(child)
        return child

    def _dismiss(self, child: Child) -> None:
        self._children.discard(child)
        child.close()

    def close(self) -> None:
        for child in list(self._children):
            self._dismiss(child)


async def _receive(pipe: int, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        try:
            chunk = os.read(pipe, size - len(data))
        except BlockingIOError:
            await readable(pipe)
            continue
        if not chunk:
            raise ChildProcessError(errno.ECHILD, "the probe child died; if nodevet was upgraded, restart the agent")
        data += chunk
    return bytes(data)

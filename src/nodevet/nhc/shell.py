"""One bash, which evaluates code and calls back for the built-in checks."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

from nodevet.nhc.call import Variables
from nodevet.runtime.children import Child, readable
from nodevet.runtime.threads import in_thread

MAX_MESSAGE = 8 << 20
MAX_OUTPUT = 1 << 20
_PRELUDE = str(Path(__file__).with_name("prelude.bash"))


class Shell:
    def __init__(self, variables: Variables, output: Callable[[str], None]) -> None:
        self.child = Child(["/bin/bash", "--noprofile", "--norc", _PRELUDE], env=os.environ, stdin=True)
        self._variables = variables
        self._output = output
        self._fields: list[bytes] = [b""]  # the last is not yet whole
        self._printed = 0
        asyncio.get_running_loop().add_reader(self.child.stderr, self._read_output)

    async def evaluate(self, code: str, answer: Callable[[list[str]], Awaitable[str | None]]) -> int | None:
        """Runs code, and gives its status, or None if the shell has ended. `answer` may reply to each message."""
        await self._send(code)
        while (message := await self._receive()) is not None:
            if message[0] == "done":
                self._read_output()
                return int(message[1])
            if message[0] == "variables":
                self._update_variables(message[1:])
            elif (reply := await answer(message)) is not None:
                await self._send(reply)
        self._read_output()
        return None

    def _update_variables(self, fields: list[str]) -> None:
        names, attributes, values = fields[::3], fields[1::3], fields[2::3]
        self._variables.values = dict(zip(names, values, strict=True))
        self._variables.exported = {name for name, flags in zip(names, attributes, strict=True) if "x" in flags}

    async def _send(self, code: str) -> None:
        variables, lines = self._variables, []
        for name, value in variables.unsent.items():
            if isinstance(value, str):
                lines.append(f"{'export ' * (name in variables.exported)}{name}={shlex.quote(value)}")
            elif isinstance(value, Mapping):
                lines.append(f"{name}=({' '.join(f'[{at}]={shlex.quote(each)}' for at, each in value.items())})")
            else:
                lines.append(f"{name}=({shlex.join(value)})")
        variables.unsent = {}
        data, pipe = os.fsencode("\n".join([*lines, code]).replace("\0", "")) + b"\0", self.child.stdin
        assert pipe
        with contextlib.suppress(BrokenPipeError):
            if len(data) <= 4096:  # the pipe is empty, so this can't block
                pipe.write(data)
            else:
                await in_thread(partial(_write, os.dup(pipe.fileno()), data))

    async def _receive(self) -> list[str] | None:
        size = 0
        while len(self._fields) < 2 or len(self._fields) < int(self._fields[0]) + 2:
            try:
                chunk = os.read(self.child.stdout, 65536)
            except BlockingIOError:
                await readable(self.child.stdout)
                continue
            if not chunk or (size := size + len(chunk)) > MAX_MESSAGE:
                return None
            self._fields[-1:] = (self._fields[-1] + chunk).split(b"\0")
        count = int(self._fields[0])
        message = self._fields[1 : count + 1]
        del self._fields[: count + 1]
        return [*map(os.fsdecode, message)]

    def _read_output(self) -> None:
        try:
            chunk = os.read(self.child.stderr, 65536)
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(self.child.stderr)
        elif self._printed < MAX_OUTPUT:
            self._printed += len(chunk)
            self._output(chunk.decode(errors="replace"))


def _write(descriptor: int, data: bytes) -> None:
    with open(descriptor, "wb") as pipe:
        pipe.write(data)

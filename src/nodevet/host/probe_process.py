"""One probe child as the agent sees it: the calls that it is working on, and when it may be killed."""

import asyncio
import marshal
import os
from collections.abc import Callable, Sequence
from typing import Any

from nodevet.runtime.children import Child

Request = tuple[str, str, tuple[Any, ...]]  # a module; a function in it; the arguments
Reply = tuple[int, Any, str | None]  # errno; the result or the error's text; a file's name


class ProbeCall:
    """A request that was sent to a probe child."""

    def __init__(self, process: "ProbeProcess", on_start: Callable[[float], None]) -> None:
        loop = asyncio.get_running_loop()
        self.process = process
        self.sent = loop.time()
        self.reply: asyncio.Future[Reply | None] = loop.create_future()  # None once the child has ended without one
        self.on_start = on_start
        self.began = 0.0
        self.thread = 0  # the kernel's id of the thread that works on it; 0 until it has begun
        self.awaited = True

    @property
    def is_over(self) -> bool:
        """Whether its thread has ended. A killed child lasts until its last thread is free, which may be another's."""
        tasks = f"/proc/{self.process.pid}/task"
        return self.reply.done() or (os.path.exists(tasks) and not os.path.exists(f"{tasks}/{self.thread}"))


class ProbeProcess:
    """Sends calls to one probe child, and hands out its replies."""

    def __init__(self, command: Sequence[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._child = Child(command, stdin=True)
        assert self._child.stdin
        self._stdin = self._child.stdin.fileno()
        self._unsent = bytearray()
        self._received = bytearray()
        self._count = 0
        self._closed = False
        self.pid = self._child.pid
        self.status = self._child.status
        self.calls: dict[int, ProbeCall] = {}
        self.blocked_by: ProbeCall | None = None  # while its main thread works on this, it reads no request
        self.retired = False
        os.set_blocking(self._stdin, False)
        self._loop.add_reader(self._child.stdout, self._read)
        self._child.status.add_done_callback(lambda _: self._ended())

    def send(self, request: Request, on_start: Callable[[float], None], *, threaded: bool) -> ProbeCall:
        self._count += 1
        data = marshal.dumps((self._count, threaded, *request))
        call = self.calls[self._count] = ProbeCall(self, on_start)
        if not threaded:
            self.blocked_by = call
        self._unsent += len(data).to_bytes(4) + data
        self._write()
        return call

    def retire(self) -> None:
        """Sends the child no more calls, and kills it as soon as nobody waits for it."""
        self.retired = True
        if not any(call.awaited for call in self.calls.values()):
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = self.retired = True
            self._loop.remove_writer(self._stdin)
            self._child.close()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # its end fails the calls
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(self._stdin, self._write_more)

    def _write_more(self) -> None:
        self._loop.remove_writer(self._stdin)
        self._write()

    def _read(self) -> None:
        try:
            chunk = os.read(self._child.stdout, 65536)
        except BlockingIOError:
            return
        self._received += chunk
        while len(self._received) >= (end := 4 + int.from_bytes(self._received[:4])):
            self._handle_message(*marshal.loads(self._received[4:end]))
            del self._received[:end]
        if not chunk:
            self._ended()
        elif self.retired:
            self.retire()

    def _handle_message(self, number: int, body: int | Reply) -> None:
        call = self.calls[number]
        if isinstance(body, int):
            call.thread = body
            call.began = self._loop.time()
            call.on_start(call.began)
            return
        del self.calls[number]
        if call is self.blocked_by:
            self.blocked_by = None
        call.reply.set_result(body)

    def _ended(self) -> None:
        self.close()
        while self.calls:
            self.calls.popitem()[1].reply.set_result(None)

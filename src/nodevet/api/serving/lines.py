"""Serving the gate protocol: its reply line, and a server for the supervisors' guards."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from nodevet.model import one_line

Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[Any, Any, None]]


def encode_reply(status: int, sentence: str) -> bytes:
    return f"{status} {one_line(sentence, 1000)}\n".encode()


@contextlib.asynccontextmanager
async def serving_connections(listener: socket.socket, handle: Handler) -> AsyncIterator[None]:
    """Runs `handle` for each connection meanwhile. At the end it cancels those that still run, and waits for them."""
    running: set[asyncio.Task[None]] = set()

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        running.add(task := asyncio.create_task(handle(reader, writer)))
        task.add_done_callback(running.discard)

    server = await asyncio.start_unix_server(connected, sock=listener, backlog=socket.SOMAXCONN)
    try:
        yield
    finally:
        server.close()
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

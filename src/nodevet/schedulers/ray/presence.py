"""Tells the agent that a Ray worker runs. Its tasks ask no gate, so a hold must wait for the worker itself."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from nodevet.api.gate import GREETING
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import ASK_EVERY, is_hold
from nodevet.runtime.threads import in_thread

RECONNECT = 0.5  # seconds
WITH_AN_OLD_AGENT = 60.0  # the same, after one that doesn't know the request


@contextlib.asynccontextmanager
async def counting_as_job(gate: Gate, job: Job) -> AsyncIterator[None]:
    """Keeps a connection to the agent during the block, which begins once no test runs."""
    # A hold may have begun since the supervisor asked. After a yes, it gives us the time to connect.
    while (obstacle := await in_thread(partial(gate.find_obstacle, job))) and is_hold(obstacle):
        await asyncio.sleep(ASK_EVERY)
    task = asyncio.create_task(_stay_connected(gate.sockets, job))
    try:
        yield
    finally:
        task.cancel()


async def _stay_connected(sockets: list[str], job: Job) -> None:
    words = ("".join(word.split()) for word in ("worker", *job.gpus.words()))
    request = GREETING + " ".join(words).encode(errors="replace") + b"\n"
    while True:
        answer = b""
        for path in sockets:
            with contextlib.suppress(OSError):
                reader, writer = await asyncio.open_unix_connection(path)
                with contextlib.closing(writer):
                    writer.write(request)
                    answer = await reader.read(1)
                break
        await asyncio.sleep(WITH_AN_OLD_AGENT if answer else RECONNECT)

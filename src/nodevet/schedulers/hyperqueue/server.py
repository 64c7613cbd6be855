"""The wrapper's side of a guard's connection: `gate`, then `job` or `blame`, and `wait` once it is held."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator

from nodevet.api.gate import GREETING, NODE_AT_FAULT
from nodevet.model import one_line
from nodevet.schedulers.hyperqueue.shift import Answer, Shift, Task


@contextlib.asynccontextmanager
async def serving(listener: socket.socket, shift: Shift, max_requeues: int) -> AsyncIterator[None]:
    """Leave it only once the worker has gone: that frees the guards."""
    talks: set[asyncio.Task[None]] = set()

    def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        talks.add(talk := asyncio.create_task(_talk(reader, writer, shift, max_requeues)))
        talk.add_done_callback(talks.discard)

    server = await asyncio.start_unix_server(connected, sock=listener, backlog=socket.SOMAXCONN)
    try:
        yield
    finally:
        server.close()
        for talk in talks:
            talk.cancel()
        await asyncio.gather(*talks, return_exceptions=True)


async def _talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, shift: Shift, max_requeues: int) -> None:
    task = None
    try:
        while line := await reader.readline():
            verb, *words = line.removeprefix(GREETING).decode(errors="replace").split()
            options = {key: value for key, _, value in (word.partition("=") for word in words)}
            if verb == "gate" and not task:
                requeues, limit = int(options["requeues"]), int(options.get("max_requeues", max_requeues))
                gpus = [word for word in words if word.startswith(("gpus=", "node_gpus="))]
                task = Task(one_line(options["job"], 64), _peer(writer), gpus, requeues, limit)
                _reply(writer, await shift.admit(task))
            elif verb == "blame" and task:
                _reply(writer, await shift.judge(task, int(options["status"])))
            elif verb == "job" and task:
                await shift.succeed(task)
            elif verb != "wait":  # which is answered below
                raise ValueError(verb)
    except (ValueError, KeyError):
        _reply(writer, (2, "not a request that this wrapper knows"))
    except asyncio.CancelledError:
        _reply(writer, (NODE_AT_FAULT, "the worker has gone"))
        raise
    except OSError:
        pass
    finally:
        if task:
            shift.leave(task)
        writer.close()


def _reply(writer: asyncio.StreamWriter, answer: Answer) -> None:
    writer.write(f"{answer[0]} {one_line(answer[1], 1000)}\n".encode())


def _peer(writer: asyncio.StreamWriter) -> int:
    credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])

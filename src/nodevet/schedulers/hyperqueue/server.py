"""The wrapper's side of a guard's connection: `gate`, then `job` or `blame`, and `wait` once it is held."""

import asyncio
import socket
from contextlib import AbstractAsyncContextManager
from functools import partial

from nodevet.api.gate import NODE_AT_FAULT, Reply, parse_request
from nodevet.api.job_gpus import JobGpus
from nodevet.api.serving.lines import encode_reply, serving_connections
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import peer_pid
from nodevet.model import one_line
from nodevet.schedulers.hyperqueue.tasks import WorkerTasks


def serving(listener: socket.socket, tasks: WorkerTasks, worker: Job) -> AbstractAsyncContextManager[None]:
    """Serves the guards meanwhile. Leave it only once the worker has gone, since that frees the guards that wait."""
    return serving_connections(listener, partial(_serve_guard, tasks=tasks, worker=worker))


async def _serve_guard(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, tasks: WorkerTasks, worker: Job
) -> None:
    task = None
    try:
        while line := await reader.readline():
            verb, options = parse_request(line)
            if verb == "gate" and not task:
                gpus, limit = JobGpus.from_options(options), int(options.get("max_requeues", worker.max_requeues))
                task = Job(one_line(options["job"], 64), gpus, int(options["requeues"]), limit)
                task.gpus = gpus if gpus.words() else worker.gpus
                _reply(writer, await tasks.admit(task, peer_pid(writer)))
            elif verb == "blame" and task:
                _reply(writer, await tasks.judge_failure(task, int(options["status"])))
            elif verb == "job" and task:
                await tasks.record_success(task)
            elif verb != "wait":  # which is answered below
                raise ValueError(verb)
    except (ValueError, KeyError):
        _reply(writer, Reply(2, "not a request that this wrapper knows"))
    except asyncio.CancelledError:
        _reply(writer, Reply(NODE_AT_FAULT, "the worker has gone"))
        raise
    except OSError:
        pass
    finally:
        if task:
            tasks.remove(task)
        writer.close()


def _reply(writer: asyncio.StreamWriter, reply: Reply) -> None:
    writer.write(encode_reply(reply.status, reply.sentence))

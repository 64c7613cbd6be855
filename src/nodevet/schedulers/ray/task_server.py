"""The supervisor's side of a guarded task's connection, which `failure.py` describes."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Coroutine
from typing import Any

from nodevet.api.gate import NODE_AT_FAULT, Reply, parse_request
from nodevet.api.job_gpus import JobGpus
from nodevet.api.serving.lines import encode_reply, serving_connections
from nodevet.errors import NodevetError
from nodevet.jobs.gate import Gate
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import peer_pid
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.ray.rounds import SharedRounds
from nodevet.schedulers.ray.worker import RayWorker

HEARTBEAT = 1.0
CONFIRMED_WITHIN = 5.0  # seconds for a fault to get a deadline, if it is one that does
BEYOND_DEADLINE = 10.0  # seconds for that, and for the raylet to end


class TaskServer:
    """Answers the guarded tasks of one worker. `left_gpus` are its GPUs if some are out; `deadline` is its longest."""

    def __init__(
        self, worker: RayWorker, gate: Gate, job: Job, left_gpus: tuple[str, ...] | None, deadline: float
    ) -> None:
        self._worker = worker
        self._rounds = SharedRounds(gate)
        self._job = job
        self._left_gpus = left_gpus
        self._deadline = deadline

    def serving(self, listener: socket.socket) -> contextlib.AbstractAsyncContextManager[None]:
        return serving_connections(listener, self._serve)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            verb, options = parse_request(await reader.readline())
            if verb != "blame" or (await _answer(writer, self._blame(options))).status != NODE_AT_FAULT:
                return
            verb, options = parse_request(await reader.readline())
            if verb != "wait" or (await _answer(writer, self._admit_wait(options))).status != NODE_AT_FAULT:
                return
            with self._worker.not_waiting_for(peer_pid(writer)) if "alone" in options else contextlib.nullcontext():
                await reader.read(1)  # until the task is cancelled, or its process ends

    async def _blame(self, options: dict[str, str]) -> Reply:
        task = Job(gpus=self._gpus_of(JobGpus.from_options(options)))
        task.began -= max(0, time.time() - float(options.get("since", "")))
        try:
            blame = await self._rounds.blame(task)
        except NodevetError as error:
            return Reply(0, str(error))
        if blame.node_at_fault:
            # The supervisor's watch sets the deadline, if the fault lasts and calls for one.
            self._worker.drain(f"a task failed; {blame.sentence}", 0, enforce=False)
        return Reply(NODE_AT_FAULT if blame.node_at_fault else 0, blame.sentence)

    async def _admit_wait(self, options: dict[str, str]) -> Reply:
        """With 75, the sentence is the number of seconds for which the task should wait."""
        if "actor" in options:
            await set_or_after(self._worker.has_deadline, CONFIRMED_WITHIN)
            if not self._worker.has_deadline.is_set():
                return Reply(0, "no actor is ended for such a fault")
        return Reply(NODE_AT_FAULT, f"{self._deadline + BEYOND_DEADLINE:.1f}")

    def _gpus_of(self, told: JobGpus) -> JobGpus:
        if (left := self._left_gpus) is None:
            return told if told.words() else self._job.gpus
        # Slurm's variables still list the GPU that is out, and its old fault is not this task's.
        return JobGpus(told.visible if told.visible is not None and set(told.visible) <= set(left) else list(left))


async def _answer(writer: asyncio.StreamWriter, work: Coroutine[Any, Any, Reply]) -> Reply:
    """Sends heartbeats until the work is done, and then its reply."""
    working = asyncio.create_task(work)
    try:
        while not (await asyncio.wait([working], timeout=HEARTBEAT))[0]:
            writer.write(b"\n")
            await writer.drain()
    finally:
        working.cancel()
    reply = working.result()
    writer.write(encode_reply(reply.status, reply.sentence))
    return reply

"""One `hq worker start` process: its id, and how to end it without costing its tasks a crash."""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Self

from nodevet.errors import BadInput
from nodevet.model import one_line
from nodevet.schedulers.hyperqueue.arguments import HqCommands
from nodevet.schedulers.hyperqueue.guard import SOCKET_VARIABLE

log = logging.getLogger(__name__)
RETRY = 1.0
AFTER_SIGNAL = 5.0
MAX_RECORD = 2**20
# Its input ends only if we are killed. It then stops the worker in our place, which frees the guards that wait.
_WATCHDOG = """
worker=$1 socket=$2; shift 2
read -r id; read -r _
for second in $(seq 30); do
  kill -0 "$worker" || break
  case $second in 1|8|15) [ -z "$id" ] || timeout 7 "$@" "$id" & ;; 25) kill "$worker" ;; 30) kill -9 "$worker" ;; esac
  sleep 1
done
rm -f "$socket"; rmdir "${socket%/*}"
"""


class HqWorker:
    """A worker whose guards find their wrapper at `socket`. It gets `timeout` seconds to heed a stop request."""

    def __init__(self, commands: HqCommands, socket: Path, timeout: float) -> None:
        self.id: int | None = None
        self._commands = commands
        self._socket = socket
        self._timeout = timeout
        self._env = {**os.environ, SOCKET_VARIABLE: str(socket)}
        self._has_id = asyncio.Event()

    @contextlib.asynccontextmanager
    async def started(self) -> AsyncIterator[Self]:
        """Starts the worker, and on the way out stops it if it still runs."""
        output, (ours, its) = asyncio.StreamReader(), os.pipe()  # with PIPE, a wait would also be for its heirs
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(output), os.fdopen(ours, "rb")
        )
        with contextlib.closing(pipe):
            try:
                self._process = await self._spawn(self._commands.start, stdout=its)
            except OSError as error:
                raise BadInput(f"cannot run {self._commands.start[0]}: {error.strerror}") from None
            finally:
                os.close(its)
            watch = ["/bin/sh", "-c", _WATCHDOG, "nodevet-watchdog", str(self.pid), str(self._socket)]
            self._watchdog = await self._spawn([*watch, *self._commands.stop], stdin=PIPE, stderr=DEVNULL)
            reading = asyncio.create_task(self._read(output))
            try:
                yield self
            finally:
                ending = asyncio.create_task(self._end(reading))
                try:
                    await asyncio.shield(ending)
                finally:
                    await ending  # even if we are told to end in the middle of it

    @property
    def pid(self) -> int:
        return self._process.pid

    async def wait(self) -> int:
        status = await self._process.wait()
        return status if status >= 0 else 128 - status

    async def wait_for_id(self) -> None:
        """Waits for the worker to print its id, since a task can arrive before that."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._has_id.wait()
        except TimeoutError:
            log.warning("the worker has not printed its id, so only a signal can stop it")
            self._has_id.set()

    async def _spawn(
        self, argv: list[str], stdin: int = DEVNULL, stdout: int = DEVNULL, stderr: int | None = None
    ) -> Process:
        # Apart from us, as a Ctrl-C that reached the worker would count as a crash.
        return await asyncio.create_subprocess_exec(
            *argv, env=self._env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )

    async def _read(self, output: asyncio.StreamReader) -> None:
        text = ""
        while chunk := await output.read(65536):
            if self.id is None:
                text = (text + chunk.decode(errors="replace"))[-MAX_RECORD:]
                record = _record(text)
                if isinstance(number := record.get("id"), int):
                    self.id = number
                    assert self._watchdog.stdin
                    self._watchdog.stdin.write(b"%d\n" % number)
                    self._has_id.set()
                    log.info("worker %d has joined", number)
                elif record:
                    log.error("hq: %s", one_line(str(record["error"])))
                    text = ""

    async def _end(self, reading: asyncio.Task[None]) -> None:
        await self._stop()
        await _kill(self._watchdog)
        await asyncio.wait([reading], timeout=RETRY)  # its last words may be an error
        reading.cancel()

    async def _stop(self) -> None:
        """Ends the worker. Only its exit is proof: `hq worker stop` returns early, and succeeds for an unknown id."""
        if self._process.returncode is not None:
            return
        asking = asyncio.create_task(self._keep_asking())
        ended = await self._ends_within(self._timeout)
        asking.cancel()
        await asyncio.wait([asking])
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not ended:
                log.warning("the worker has not stopped; sending %s, which may cost its tasks a crash", number.name)
                with contextlib.suppress(ProcessLookupError):
                    self._process.send_signal(number)
                ended = await self._ends_within(AFTER_SIGNAL)

    async def _keep_asking(self) -> None:
        await self._has_id.wait()
        while self.id is not None:
            try:
                request = await self._spawn([*self._commands.stop, str(self.id)])
                try:
                    async with asyncio.timeout(self._timeout / 2):
                        status = await request.wait()
                finally:
                    await _kill(request)
                problem = f"status {status}" if status else None
            except OSError as error:
                problem = error.strerror or "no answer"
            if problem:
                log.warning("`hq worker stop %d` failed: %s", self.id, problem)
            await asyncio.sleep(RETRY if problem else self._timeout / 4)

    async def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._process.wait()
        return self._process.returncode is not None


async def _kill(process: Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):  # also a TimeoutError, from one that is stuck in the kernel
            os.killpg(process.pid, signal.SIGKILL)
            async with asyncio.timeout(RETRY):
                await process.wait()


def _record(text: str) -> dict[str, object]:
    """The worker's own record or its error, once it is whole. Before HyperQueue 0.25 no array was around it."""
    for start in re.finditer(r"^[\[{]", text, re.MULTILINE):
        with contextlib.suppress(ValueError, RecursionError):
            value, _ = json.JSONDecoder().raw_decode(text, start.start())
            record = value[0] if isinstance(value, list) and value else value
            if isinstance(record, dict) and (isinstance(record.get("id"), int) or "error" in record):
                return record
    return {}

"""One `hq worker start` process: its id, and how to end it without costing its tasks a crash."""

import asyncio
import contextlib
import logging
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Self

from nodevet.errors import BadInput
from nodevet.model import Refused, one_line
from nodevet.schedulers.hyperqueue.arguments import HqCommands
from nodevet.schedulers.hyperqueue.client import BRIEFLY, HqClient, find_record, kill_group
from nodevet.schedulers.hyperqueue.guard import SOCKET_VARIABLE

log = logging.getLogger(__name__)
LAST_WORDS = 1.0
AFTER_SIGNAL = 5.0
MAX_RECORD = 2**20
_WITHOUT_ACCESS = (
    "without a client's access only a signal can stop this worker, and HyperQueue then counts a crash against each"
    " of its running tasks; give that access with --client-dir, or submit with a --crash-limit above --max-requeues"
)
# Its input ends only if we are killed. It then stops the worker in our place, which frees the guards that wait.
# The last line of that input is the id, or `none` if only a signal can stop the worker.
_WATCHDOG = """
worker=$1 socket=$2; shift 2
id=; while read -r line; do id=$line; done
ask() { [ -z "$id" ] || { [ "$id" != none ] && timeout 7 "$@" "$id"; }; }
[ "$id" != none ] || kill -TERM "-$worker"
for second in $(seq 30); do
  kill -0 "$worker" || break
  case $second in
    1) ask "$@" & ;;
    8|15) ask "$@" || kill -TERM "-$worker" & ;;
    25) kill -TERM "-$worker" ;;
    30) kill -KILL "-$worker" ;;
  esac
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
        self._client = HqClient(commands, timeout / 2)
        self._examining: asyncio.Task[None] | None = None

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
                record = find_record(text) or {}
                if isinstance(number := record.get("id"), int):
                    self.id = number
                    self._tell_watchdog(number)
                    self._examining = asyncio.create_task(self._examine_access(record))
                    self._has_id.set()
                    log.info("worker %d has joined", number)
                elif record:
                    log.error("hq: %s", one_line(str(record["error"])))
                    text = ""

    async def _end(self, reading: asyncio.Task[None]) -> None:
        await self._stop()
        if self._examining:
            self._examining.cancel()
            await asyncio.wait([self._examining])
        await kill_group(self._watchdog)
        await asyncio.wait([reading], timeout=LAST_WORDS)  # its last words may be an error
        reading.cancel()

    async def _examine_access(self, record: dict[str, Any]) -> None:
        if isinstance(answer := await self._client.examine(record), Refused):
            if not await self._client.may_ask():
                self._tell_watchdog("none")
            log.warning("%s; %s", answer.reason, _WITHOUT_ACCESS)

    def _tell_watchdog(self, worker: object) -> None:
        assert self._watchdog.stdin
        self._watchdog.stdin.write(f"{worker}\n".encode())

    async def _stop(self) -> None:
        """Ends the worker. Only its exit is proof: `hq worker stop` returns early, and succeeds for an unknown id."""
        if self._process.returncode is not None:
            return
        steps = [asyncio.create_task(self._ask_to_stop()), asyncio.create_task(self._process.wait())]
        await asyncio.wait(steps, timeout=self._timeout, return_when=asyncio.FIRST_COMPLETED)
        for step in steps:
            step.cancel()
        await asyncio.wait(steps)
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process.returncode is None:
                log.warning("the worker has not stopped; sending %s, which may cost its tasks a crash", number.name)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, number)  # `hq` may be a script's child; each task has a group of its own
                await self._wait_for_exit(AFTER_SIGNAL)

    async def _ask_to_stop(self) -> None:
        """Returns once only a signal is left. Any delay then would let more tasks start, and pay for it."""
        await self._has_id.wait()
        if self.id is not None and self._examining:
            await asyncio.wait([self._examining], timeout=min(BRIEFLY, self._timeout / 4))
            await self._client.keep_asking(self.id)

    async def _wait_for_exit(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._process.wait()

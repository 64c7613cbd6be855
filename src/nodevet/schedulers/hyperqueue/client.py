"""Asks HyperQueue's server to stop a worker. That takes a client's access, which a worker need not have."""

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from typing import Any

from nodevet.model import Decision, Granted, Refused, one_line
from nodevet.runtime.threads import in_thread
from nodevet.schedulers.hyperqueue.arguments import HqCommands, find_access

log = logging.getLogger(__name__)
RETRY = 1.0  # seconds
TRIES = 3
BRIEFLY = 3.0  # seconds for what is unlikely to work, or may hang


class HqClient:
    """The server as one worker's wrapper reaches it. A request has `timeout` seconds."""

    def __init__(self, commands: HqCommands, timeout: float) -> None:
        self._commands = commands
        self._timeout = timeout
        self._address: object = None  # the access file's part for clients, when the worker joined
        self._is_other_server = False
        self._has_failed = False

    async def examine(self, worker: dict[str, Any]) -> Decision:
        """Tries the access, given the record that the worker printed of itself."""
        if (access := await self._read_access()) is not None:
            self._address = access.get("client")
        if isinstance(answer := await self.may_ask(), Refused):
            return answer
        try:
            _, output = await _run([*self._commands.info, str(worker["id"])], self._timeout)
        except OSError as error:
            self._has_failed = True
            return Refused(f"`hq worker info` failed: {error.strerror or 'no answer'}")
        shown = find_record(output)
        if shown and "error" in shown:
            self._has_failed = True
            return Refused(one_line(str(shown["error"])))
        # A stop sent to another server would hit a stranger's worker, and report success.
        self._is_other_server = output.strip() == "[]" or bool(shown and _place(shown) != _place(worker))
        return await self.may_ask()

    async def may_ask(self) -> Decision:
        """Refuses if a request can't reach the worker's own server."""
        folder, access = self._commands.client_dir, await self._read_access()
        if access is not None and "client" not in access:
            return Refused(f"the access file in {folder} is for workers only")
        if self._is_other_server or (access and self._address and access["client"] != self._address):
            return Refused(f"the access file in {folder} leads to another server than the worker's")
        return Granted()

    async def keep_asking(self, worker: int) -> None:
        """Repeats the stop request. It returns only when more requests would be of no use."""
        if isinstance(answer := await self.may_ask(), Refused):
            log.warning("the worker can't be asked to stop: %s", answer.reason)
            return
        tries = 1 if self._has_failed else TRIES
        while True:
            try:
                timeout = min(self._timeout, BRIEFLY) if self._has_failed else self._timeout
                status, _ = await _run([*self._commands.stop, str(worker)], timeout)
                problem = f"status {status}" if status else None
            except OSError as error:
                problem = error.strerror or "no answer"
            if problem:
                log.warning("`hq worker stop %d` failed: %s", worker, problem)
                if not (tries := tries - 1):
                    return
            await asyncio.sleep(RETRY if problem else self._timeout / 2)

    async def _read_access(self) -> dict[str, Any] | None:
        with contextlib.suppress(TimeoutError):  # it is often on a shared file system, which may be the fault
            async with asyncio.timeout(RETRY):
                return await in_thread(lambda: find_access(self._commands.client_dir))
        return None


def find_record(text: str) -> dict[str, Any] | None:
    """A worker's record or hq's error, once it is whole. Before HyperQueue 0.25 no array was around it."""
    for start in re.finditer(r"^[\[{]", text, re.MULTILINE):
        with contextlib.suppress(ValueError, RecursionError):
            value, _ = json.JSONDecoder().raw_decode(text, start.start())
            record = value[0] if isinstance(value, list) and value else value
            if isinstance(record, dict) and (isinstance(record.get("id"), int) or "error" in record):
                return record
    return None


async def kill_group(process: Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(OSError):  # also a TimeoutError, from one that is stuck in the kernel
            os.killpg(process.pid, signal.SIGKILL)
            async with asyncio.timeout(RETRY):
                await process.wait()


async def _run(argv: list[str], timeout: float) -> tuple[int, str]:
    """The status and the output. Raises `OSError`, also at the timeout."""
    process = await asyncio.create_subprocess_exec(*argv, stdin=DEVNULL, stdout=PIPE, start_new_session=True)
    try:
        async with asyncio.timeout(timeout):
            output, _ = await process.communicate()
            return await process.wait(), output.decode(errors="replace")
    finally:
        await kill_group(process)


def _place(worker: dict[str, Any]) -> object:
    configuration = worker.get("configuration")
    return configuration.get("listen_address") if isinstance(configuration, dict) else None

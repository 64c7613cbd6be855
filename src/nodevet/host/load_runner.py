"""Runs one of the programs in `loads`, and gathers what its workers say."""

import asyncio
import contextlib
import hashlib
import os
import platform
import ssl
import sys
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from nodevet.host import loads
from nodevet.host.commands import DeadlineMissed
from nodevet.host.view import Host

PATIENCE = 60.0  # seconds beyond the plan, after which a worker has hung
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class WorkerResult(Struct, frozen=True):
    """What became of one worker. If it is not `done`, it has either an `error` or has `hung`."""

    done: bool = False
    hung: bool = False
    error: str = ""  # why it could not do its work
    wrong: str = ""  # the wrong answer that it got
    io_error: str = ""
    skip: str = ""  # why there was nothing for it to do
    speeds: dict[str, float] = {}
    crowded: bool = False  # other programs were busy at the same time
    method: str = ""
    remark: str = ""  # why its speeds are missing, or must not be compared


def is_this_machine(host: Host) -> bool:
    """Whether the host's root shows the kernel that we run on, so that a load would reach the hardware in it."""
    with contextlib.suppress(OSError):
        return host.root == Path("/") or host.read(_BOOT_ID) == Path(_BOOT_ID).read_text()
    return False


def describe_software() -> str:
    """What the speed of the loads depends on. Two builds of one version of Python can differ by a third."""
    libraries = f"{sys.version} {zlib.ZLIB_RUNTIME_VERSION} {ssl.OPENSSL_VERSION} {_find_libc_version()}"
    return f"Python {platform.python_version()} build {hashlib.sha256(libraries.encode()).hexdigest()[:6]}"


def _find_libc_version() -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return os.confstr("CS_GNU_LIBC_VERSION")
    return None


async def run_load(
    host: Host,
    module: str,
    plan: Sequence[object],
    seconds: float,
    workers: Collection[int],
    planned: float,
    on: str = "",
) -> dict[int, WorkerResult]:
    """Gives a module its plan and its `seconds`, and returns a result for each worker. `on` names the one subject."""
    left = host.deadline - asyncio.get_running_loop().time()
    is_patient = left >= planned + PATIENCE / 10  # else the check's `timeout` is too short to prove a hang
    argv = loads.command(module, msgspec.json.encode(plan).decode(), str(seconds))
    try:
        within = host.within(min(left, planned + PATIENCE))
        done, is_late = await within.run(argv, subject=f"{module} load {on}", keep=1 << 20), False
    except DeadlineMissed as missed:
        done, is_late = missed.output, True
    facts: dict[int, dict[str, Any]] = {worker: {} for worker in workers}
    for line in done.stdout.splitlines():
        with contextlib.suppress(msgspec.DecodeError):  # a kill can cut the last line
            said = msgspec.json.decode(line)
            facts[said["worker"]].update(said)
    last = done.stderr.strip().rpartition("\n")[2]
    why = "the test ran out of time" if is_late else f"the test {done.find_interruption() or f'failed: {last}'}"
    for said in facts.values():
        if not (said.get("done") or said.get("error")):
            said.update({"hung": True} if is_late and is_patient and said.get("started") else {"error": why})
    return {worker: msgspec.convert(said, WorkerResult) for worker, said in facts.items()}

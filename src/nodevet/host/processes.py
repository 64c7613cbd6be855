"""The process table. Every read is made in the probe child, as a stuck task can block its readers."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nodevet.host import file_probes, mounts, process_probes, user_probes
from nodevet.host.view import Host, Unreadable

MAX_NAME = 15  # the kernel keeps no more of a program's name


class ProcessEntry(NamedTuple):
    pid: int
    name: str
    state: str

    def runs(self, program: str) -> bool:
        return self.name in (program, program[:MAX_NAME]) and self.state not in ("Z", "X")


class BlockedTask(NamedTuple):
    """A task in uninterruptible sleep."""

    pid: int
    name: str
    started: int
    switches: int  # unchanged for as long as it doesn't run
    waits_in: str


async def table(host: Host) -> list[ProcessEntry]:
    return await host.once(_read)


async def among(host: Host, pids: Sequence[int]) -> list[ProcessEntry]:
    rows = await host.probe(f"processes {pids}", process_probes.states, host.path("/proc"), list(pids)) if pids else []
    return [ProcessEntry(*row) for row in rows]


async def hidden(host: Host) -> bool:
    """Whether `hidepid` keeps other users' processes from us."""
    if any(process.pid == 1 for process in await table(host)):
        return False
    proc = (await mounts.table(host)).get("/proc")
    return bool(proc and any(re.fullmatch(r"hidepid=(?!0|off).*", option) for option in proc.options))


async def owners(host: Host, pids: Sequence[int]) -> dict[int, int]:
    """The processes' effective user ids."""
    texts = await _files(host, pids, "status")
    return {pid: int(uid[1]) for pid, text in texts.items() if (uid := re.search(r"^Uid:\s+\d+\s+(\d+)", text, re.M))}


async def command_lines(host: Host, pids: Sequence[int], subject: str) -> dict[int, str]:
    texts = await _files(host, pids, "cmdline", subject)
    return {pid: text.rstrip("\0").replace("\0", " ") for pid, text in texts.items()}


async def user_id(host: Host, user: str) -> int:
    if user == "root" or user.isdecimal():
        return 0 if user == "root" else int(user)
    uid = await host.probe(f"user {user}", user_probes.find_user_id, host.path("/etc/passwd"), user)
    if uid is None:
        raise Unreadable(f"there is no user {user}")
    return uid


async def blocked(host: Host, *, threads: bool) -> list[BlockedTask]:
    """The tasks in D state, without kernel threads, some of which idle in it, and frozen tasks, which only look so."""
    count, rows = await host.probe("blocked", process_probes.blocked, host.path("/proc"), threads)
    if not count:
        raise _empty(host)
    return [
        BlockedTask(pid, name, started, sum(map(int, switches)), "" if wchan == "0" else wchan)
        for pid, name, started, status, wchan in rows
        if (switches := re.findall(r"^\w+_ctxt_switches:\s+(\d+)", status, re.M)) and "refrigerator" not in wchan
    ]


async def _read(host: Host) -> list[ProcessEntry]:
    if not (rows := await host.probe("processes", process_probes.states, host.path("/proc"), None)):
        raise _empty(host)
    return [ProcessEntry(*row) for row in rows]


async def _files(host: Host, pids: Sequence[int], name: str, subject: str = "") -> dict[int, str]:
    paths = [host.path(f"/proc/{pid}/{name}") for pid in pids]
    texts = await host.probe(f"{name} {subject}", file_probes.read_all, paths)
    return {pid: text for pid, text in zip(pids, texts, strict=True) if text is not None}


def _empty(host: Host) -> Unreadable:
    return Unreadable(f"{host.path('/proc')} lists no process")

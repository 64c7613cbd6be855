"""The process table as `ps` would show it. Each column is read only if something asks for it, and then once a round."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nodevet.host import ps_probes, user_probes
from nodevet.host.view import Host, T, Ts, Unreadable


class ProcessSpared(Exception):
    """A process was not killed or reniced. The text says why."""


class ProcessListing(NamedTuple):
    pids: list[int]
    time: float  # since boot


class Titles(NamedTuple):
    lines: dict[int, str]  # kernel threads are `[name]`, and zombies are left out
    stuck: list[int]  # their command lines could not be read in time, so their names stand in


class ProcessStats(NamedTuple):
    name: str
    parent: int
    cpu_seconds: float
    started: float  # since boot
    is_kernel: bool

    def cpu_percent(self, uptime: float) -> float:
        """Its use of a CPU over its life, taken as a second at least: the first ticks would give any figure."""
        return 100 * self.cpu_seconds / max(uptime - self.started, 1)


async def listing(host: Host) -> ProcessListing:
    return await host.once(_listing)


async def titles(host: Host, pids: Sequence[int] | None = None) -> Titles:
    return await host.once(_titles) if pids is None else Titles(*await _column(host, ps_probes.titles, pids))


async def stats(host: Host, pids: Sequence[int] | None = None) -> dict[int, ProcessStats]:
    """The figures of all processes as the round found them, or of `pids` as they are now."""
    if pids is None:
        return await host.once(_stats)
    return {pid: ProcessStats(*row) for pid, row in (await _column(host, ps_probes.stats, pids)).items()}


async def sizes(host: Host, first_uid: int = 0) -> dict[int, tuple[int, int]]:
    """The processes' virtual and resident kB. `first_uid` spares a read for each of the kernel's many threads."""
    return await host.once(_sizes, first_uid)


async def owners(host: Host, pids: Sequence[int]) -> dict[int, int]:
    """The effective user ids of those processes that still exist."""
    return await _column(host, ps_probes.owners, pids) if pids else {}


async def user_names(host: Host, uids: Iterable[int]) -> dict[int, str]:
    """The users' names. A user without a name goes by number."""
    names = await host.once(_names)
    if unknown := sorted(set(uids) - names.keys()):
        found = await host.probe("user names", user_probes.account_names, host.path("/etc/passwd"), unknown)
        names |= {uid: found.get(uid, str(uid)) for uid in unknown}
    return names


async def ancestry(host: Host, pid: int) -> list[int]:
    return await host.probe("ps ancestry", ps_probes.ancestry, pid)


async def act(host: Host, pid: int, niceness: int | None = None) -> None:
    """Kills a process of this round's listing, or renices it. Raises `ProcessSpared` if it does not.

    It spares pid 1, the kernel's threads, ourselves, our ancestors and descendants, and a later holder of the id.
    """
    listed = (await listing(host)).time
    if why := await host.probe("ps act", ps_probes.act, host.path("/proc"), pid, listed, niceness):
        raise ProcessSpared(why)


async def _column(host: Host, read: Callable[[str, list[int], *Ts], T], pids: Sequence[int], *more: *Ts) -> T:
    return await host.probe(f"ps {read.__name__}", read, host.path("/proc"), list(pids), *more)


async def _listing(host: Host) -> ProcessListing:
    found = ProcessListing(*await host.probe("ps", ps_probes.listing, host.path("/proc")))
    if not found.pids:
        raise Unreadable(f"{host.path('/proc')} lists no process")
    return found


async def _titles(host: Host) -> Titles:
    return await titles(host, (await listing(host)).pids)


async def _stats(host: Host) -> dict[int, ProcessStats]:
    return await stats(host, (await listing(host)).pids)


async def _sizes(host: Host, first_uid: int) -> dict[int, tuple[int, int]]:
    return await _column(host, ps_probes.sizes, (await listing(host)).pids, first_uid)


async def _names(host: Host) -> dict[int, str]:
    return {0: "root"}

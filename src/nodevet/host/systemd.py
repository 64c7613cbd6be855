"""Asks systemd about a unit."""

import time

from msgspec import Struct

from nodevet.host.view import Host, Unreadable

_PROPERTIES = "LoadState,ActiveState,SubState,Result,ActiveExitTimestampMonotonic"


class UnitState(Struct, frozen=True):
    installed: bool
    state: str
    substate: str
    result: str
    down_for: float | None  # seconds since it was last active; None if it never was in this boot


async def unit(host: Host, name: str) -> UnitState:
    done = await host.run(["systemctl", "show", f"--property={_PROPERTIES}", "--", name])
    if why := done.find_interruption():
        raise Unreadable(f"cannot ask systemd about {name}: systemctl {why}")
    said = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
    if done.status or not said.get("ActiveState"):  # in a chroot, it succeeds and says nothing
        why = done.stderr.strip().partition("\n")[0] or f"systemctl exited with status {done.status}"
        raise Unreadable(f"cannot ask systemd about {name}: {why}")
    left = int(said.get("ActiveExitTimestampMonotonic") or 0) / 1e6
    return UnitState(
        installed=said.get("LoadState") != "not-found",
        state=said["ActiveState"],
        substate=said.get("SubState", ""),
        result=said.get("Result", ""),
        down_for=time.monotonic() - left if left else None,
    )

"""Checks of processors, memory, adapters and machine check errors."""

import contextlib
import re
from functools import partial

from nodevet.host import Unreadable, cpus, meminfo, net
from nodevet.nhc import amounts, match
from nodevet.nhc.call import PATH, BuiltinCall, find_signal

_RAM, _SWAP = ("MemTotal",), ("SwapTotal",)
_FREE_RAM, _FREE_SWAP = ("MemFree", "Buffers", "Cached"), ("SwapFree",)
_MEMORY = {"HW_RAM_TOTAL": _RAM, "HW_RAM_FREE": _FREE_RAM, "HW_SWAP_TOTAL": _SWAP, "HW_SWAP_FREE": _FREE_SWAP}
_MCE_RATE = re.compile(r"^[ \t]*(un)?corrected memory errors:.*\n.*\n[ \t]*(\d+)", re.MULTILINE)


async def nhc_hw_gather_data(call: BuiltinCall) -> None:
    """Sets the `HW_*` variables. What can't be read stays unset."""
    with contextlib.suppress(Unreadable, OSError):
        counts = map(str, await cpus.as_listed(call.host))
        call.variables.set(dict(zip(("HW_SOCKETS", "HW_CORES", "HW_THREADS"), counts, strict=True)))
    for name, parts in _MEMORY.items():
        with contextlib.suppress(Unreadable, OSError):
            call.variables.set({name: str(await _kilobytes(call, parts))})


async def check_hw_cpuinfo(call: BuiltinCall) -> None:
    counts = await cpus.as_listed(call.host)
    for what, actual, expected in zip(("socket", "core", "thread"), counts, call.args, strict=False):
        if expected and actual != amounts.number(expected):
            raise call.die(f"Actual CPU {what} count ({actual}) does not match expected ({expected}).")


async def check_hw_ib(call: BuiltinCall) -> None:
    from nodevet.host import rdma  # only nodes with InfiniBand need it

    rate, name = call.padded_args(2)
    device, _, number = name.partition(":")
    if number:
        call.subject = f"ib:{device}/{number}"
    if not rdma.serves_user_space(call.host):
        await call.host.require_sysfs()
        raise call.die("Version mismatch between kernel OFED drivers and userspace OFED libraries.")
    for port in await rdma.ports(call.host, [device or "*"], counters=False):
        up = (port.state, port.physical_state) == ("ACTIVE", "LinkUp")
        if up and rate in ("", f"{port.rate or 0:g}") and name in ("", f"{port.device}:{port.number}"):
            return
    raise call.die(f"No IB port{name and f' {name}'} is ACTIVE (LinkUp{rate and f' {rate} Gb/sec'}).")


async def check_hw_eth(call: BuiltinCall) -> None:
    name = call.padded_args(1)[0]
    if re.fullmatch(r"[\w.-]+", name):
        call.subject = f"net:{name}"
    if not any(map(match.glob(name), await net.every_name(call.host))):
        raise call.die(f"Ethernet device {name} not detected.")


async def check_hw_mcelog(call: BuiltinCall) -> None:
    get, values = call.variables.get, call.variables.values
    argv = [*(get("MCELOG").split() or ["mcelog"]), *get("MCELOG_ARGS", "--client").split()]
    if not await call.host.which(argv[0], get("PATH", PATH)):
        return
    if number := find_signal((done := await call.run(argv)).status):
        raise Unreadable(f"mcelog was ended by signal {number}")
    output = done.stdout
    if not output.strip() or "Connection refused" in output:
        return
    limits = {"": values.get("MCELOG_MAX_CORRECTED_RATE", "9"), "un": values.get("MCELOG_MAX_UNCORRECTED_RATE", "0")}
    if not all(limits.values()):
        call.notes.append(f"{call.name}:  MCEs detected:  {output.strip()}")
        raise call.die("MCEs detected in log.")
    for kind, count in _MCE_RATE.findall(output):
        if int(count) > amounts.number(limits[kind]):
            errors = f"{count} {kind.upper()}corrected memory errors"
            raise call.die(f"MCEs detected - {errors} detected (limit of {limits[kind]}/day).")


async def _kilobytes(call: BuiltinCall, parts: tuple[str, ...]) -> int:
    return sum([await meminfo.size(call.host, part) for part in parts]) // 1024


async def _check_total(call: BuiltinCall, what: str, parts: tuple[str, ...]) -> None:
    least, most, fudge = call.padded_args(3)
    actual, share = await _kilobytes(call, parts), amounts.percent(fudge)
    slack = amounts.size(fudge or "0") if share is None else actual * share // 100
    if (limit := call.parse_limit(least or "0", amounts.size)) is not None and actual + slack < limit:
        _fail(call, f"Actual {what} ({actual} kB) less than minimum allowed ({limit} kB).", least, fudge)
    if (limit := call.parse_limit(most or "0", amounts.size)) is not None and actual - slack > limit:
        _fail(call, f"Actual {what} ({actual} kB) greater than maximum allowed ({most and limit} kB).", most, fudge)


async def _check_free(call: BuiltinCall, what: str, parts: tuple[str, ...]) -> None:
    if not (least := call.padded_args(1)[0]):
        call.warn("No limit is given, so nothing is checked.")
    elif (limit := call.parse_limit(least, amounts.size)) is not None:
        actual = await _kilobytes(call, parts)
        if actual < limit:
            _fail(call, f"Not enough {what} ({actual} kB < {limit} kB).", least)


def _fail(call: BuiltinCall, detail: str, *limits: str) -> None:
    if not (ignored := [limit for limit in limits if "i" in limit.lower()]):
        raise call.die(detail)
    call.warn(f"{detail}  NHC ignores {ignored[0]}; to enforce it, leave out the i.")


check_hw_physmem = partial(_check_total, what="RAM size", parts=_RAM)
check_hw_swap = partial(_check_total, what="SWAP size", parts=_SWAP)
check_hw_mem = partial(_check_total, what="system memory", parts=_RAM + _SWAP)
check_hw_physmem_free = partial(_check_free, what="RAM free", parts=_FREE_RAM)
check_hw_swap_free = partial(_check_free, what="swap free", parts=_FREE_SWAP)
check_hw_mem_free = partial(_check_free, what="free memory", parts=_FREE_RAM + _FREE_SWAP)

"""Checks of the load, and for processes that use too much."""

import re
from collections.abc import Callable, Iterable

from nodevet.errors import BadInput
from nodevet.host import Unreadable, boot, meminfo, ps
from nodevet.nhc import amounts, match
from nodevet.nhc.builtins import acting
from nodevet.nhc.call import BuiltinCall, Message

Flags = dict[str, str]


async def check_ps_loadavg(call: BuiltinCall) -> None:
    loads = re.findall(r"\d+\.\d+", call.host.read("/proc/loadavg"))
    if len(loads) < 3:
        raise Unreadable(f"{call.host.path('/proc/loadavg')} gives no load")
    for minutes, load, limit in zip((1, 5, 15), loads, call.args, strict=False):
        start = f"{minutes}-minute load average too high: "
        if re.fullmatch(r"[0-9]*\.[0-9]+|[0-9]+\.", limit):  # NHC passes whatever the load
            if float(load) >= float(limit):
                call.warn(f"{start} {load} >= {limit}; only a whole number makes this line fail")
        elif limit and int(float(load)) >= amounts.number(limit):
            raise call.die(f"{start} {int(float(load))} >= {limit}")


async def check_ps_cpu(call: BuiltinCall) -> None:
    flags, limit = _arguments(call, "CPU")
    most, stats, uptime = amounts.number(limit.removesuffix("%")), await ps.stats(call.host), boot.uptime(call.host)
    over = {pid: share for pid, stat in stats.items() if (share := stat.cpu_percent(uptime)) >= most}
    await _report(call, flags, over, lambda pid: f"using {_one_decimal(over[pid])}% CPU (limit {most}%)")


async def check_ps_mem(call: BuiltinCall) -> None:
    flags, limit = _arguments(call, "Memory")
    if limit.endswith("%"):
        raise BadInput("Percentage not supported by this check.")
    await _check_size(call, flags, limit, 0, "memory (RAM+swap)")


async def check_ps_physmem(call: BuiltinCall) -> None:
    flags, limit = _arguments(call, "Memory")
    if (most := amounts.percent(limit)) is None:
        await _check_size(call, flags, limit, 1, "RAM")
        return
    total, sizes = await _ram(call), await _sizes(call, flags)
    over = {pid: 100 * used / total for pid, (_, used) in sizes.items() if 100 * used >= most * total}
    await _report(call, flags, over, lambda pid: f"using {_one_decimal(over[pid])}% RAM (limit {most}%)")


async def check_ps_time(call: BuiltinCall) -> None:
    flags, limit = _arguments(call, "CPU time")
    if not (given := re.fullmatch(r"(?:([0-9]{1,12})m)?(?:([0-9]{1,12})s?)?", limit)):
        raise BadInput(f'Invalid characters in CPU time limit "{limit}"')
    most = int(given[1] or 0) * 60 + int(given[2] or 0)
    over = {pid: stat.cpu_seconds for pid, stat in (await ps.stats(call.host)).items() if stat.cpu_seconds >= most}
    note = f"(limit {most // 60}m{most % 60:02}s)"
    await _report(call, flags, over, lambda pid: f"has consumed {_minutes(over[pid])} of CPU time {note}")


async def check_ps_kswapd(call: BuiltinCall) -> None:
    if len(call.args) < 2:
        raise BadInput("it takes a CPU time in seconds, and a ratio")
    seconds, ratio = map(amounts.number, call.args[:2])
    stats = (await ps.stats(call.host)).values()
    threads = sorted((int(each.cpu_seconds), each.name) for each in stats if each.is_kernel and "kswapd" in each.name)
    if len(threads) < 2:
        return
    (least, idlest), (most, busiest) = threads[0], threads[-1]
    if most > seconds:
        detail = f"{busiest} has used {most}s of CPU time (limit {seconds}s)"
    elif most // least > ratio if least else most > seconds // 2:
        detail = f"{busiest} has used {most}s of CPU time, but {idlest} only {least}s (limit {ratio} times as much)"
    else:
        return
    await acting.take_actions(call, call.args[2:], [(0, detail)])


async def nhc_ps_gather_data(call: BuiltinCall) -> None:
    """Sets the `PS_*` arrays. `PS_PROCS` lists the ids, by which the others are indexed."""
    host = call.host
    lines, stats, sizes = (await ps.titles(host)).lines, await ps.stats(host), await ps.sizes(host)
    owners = await ps.owners(host, [pid for pid in lines if pid in stats and pid in sizes])
    names, total, uptime = await ps.user_names(host, owners.values()), await _ram(call), boot.uptime(host)
    columns: dict[str, Callable[[int], object]] = {
        "PS_USER": lambda pid: names[owners[pid]],
        "PS_UID": lambda pid: owners[pid],
        "PS_PPID": lambda pid: stats[pid].parent,
        "PS_PCPU": lambda pid: _one_decimal(stats[pid].cpu_percent(uptime)),
        "PS_PMEM": lambda pid: _one_decimal(100 * sizes[pid][1] / total),
        "PS_RSS": lambda pid: sizes[pid][1],
        "PS_VSZ": lambda pid: sizes[pid][0],
        "PS_TIME": lambda pid: _minutes(stats[pid].cpu_seconds),
        "PS_ARGS": lambda pid: lines[pid],
    }
    call.variables.set({name: {pid: str(value(pid)) for pid in owners} for name, value in columns.items()})
    call.variables.set({"PS_PROCS": [*map(str, owners)], "MAX_SYS_UID": str(await acting.last_system_uid(call))})


def _arguments(call: BuiltinCall, what: str) -> tuple[Flags, str]:
    found, rest = call.flags()
    if not rest or not rest[0]:
        raise BadInput(f"{what} utilization limit required.")
    return dict(found), rest[0]


async def _check_size(call: BuiltinCall, flags: Flags, limit: str, column: int, what: str) -> None:
    most, sizes = amounts.size(limit), await _sizes(call, flags)
    over = {pid: row[column] for pid, row in sizes.items() if row[column] >= most}
    size = amounts.format_size
    await _report(call, flags, over, lambda pid: f"using {size(over[pid])} {what} (limit {size(most)})")


async def _report(call: BuiltinCall, flags: Flags, over: Iterable[int], describe: Callable[[int], str]) -> None:
    """Reports those of the processes over the limit that the flags select. Only their owners and titles are read."""
    test, user = match.compiled(flags.get("m") or "*"), flags.get("u", "")
    niceness = amounts.number(flags["r"]) if "r" in flags else None
    owners = await ps.owners(call.host, await acting.filter_by_owner(call, list(over), user))
    if not owners:
        return
    last = -1 if "A" in flags else await acting.last_system_uid(call)
    named = bool(user) and not user.startswith("!") and user != "*"
    lines, stuck = await ps.titles(call.host, [pid for pid, uid in owners.items() if uid > last or named])
    lines = {pid: title if "f" in flags else title.partition(" ")[0] for pid, title in lines.items()}
    # A name is too little to go by where the pattern says whom to spare.
    pids = [pid for pid, title in lines.items() if test(title) and not (pid in stuck and "!" in flags.get("m", ""))]
    names = await ps.user_names(call.host, [owners[pid] for pid in pids])

    def detail(pid: int) -> Message:
        usage = describe(pid)
        return Message(f'Process "{lines[pid]}" ({pid}) of {names[owners[pid]]} {usage}', f"Process {pid} {usage}")

    offenders = [pid for pid in pids if owners[pid] > last]
    if pids and not offenders:
        call.warn(detail(pids[0]) + "; without -A, system users are skipped")
    text = ""
    for count, pid in enumerate(offenders if "a" in flags else offenders[:1], 1):
        text = detail(pid) + (await _act_on(call, flags, pid, niceness) if call.acts else "")
        if "a" in flags:
            call.notes.append(f"{call.name}:  {text} ({count})")
    if "a" in flags and text:
        acting.fail_or_warn(call, text + f" (last of {len(offenders)})", "0" not in flags, len(offenders))
    elif text:
        acting.fail_or_warn(call, text, "0" not in flags)


async def _act_on(call: BuiltinCall, flags: Flags, pid: int, niceness: int | None) -> str:
    done = ""
    if "K" in flags and (stat := (await ps.stats(call.host, [pid])).get(pid)):
        owners = await ps.owners(call.host, [pid, stat.parent])
        is_same = stat.started <= (await ps.listing(call.host)).time
        if is_same and stat.parent > 1 and owners.get(stat.parent, -1) == owners.get(pid):
            done += (await acting.kill(call, stat.parent))[1]
    if "k" in flags or "K" in flags:
        done += (await acting.kill(call, pid))[1]
    elif niceness is not None:
        try:
            await ps.act(call.host, pid, niceness)
            done += f"; reniced to {niceness}"
        except ps.ProcessSpared as why:
            done += f"; did not renice it: {why}"
    if flags.get("e"):
        call.start(flags["e"])
        done += f'; "{flags["e"]}" in progress'
    return done


async def _sizes(call: BuiltinCall, flags: Flags) -> dict[int, tuple[int, int]]:
    return await ps.sizes(call.host, 0 if "A" in flags or "u" in flags else await acting.last_system_uid(call) + 1)


async def _ram(call: BuiltinCall) -> int:
    return max(1, await meminfo.size(call.host, "MemTotal") // 1024)


def _one_decimal(value: float) -> str:
    return f"{int(value * 10) / 10:.1f}"


def _minutes(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"

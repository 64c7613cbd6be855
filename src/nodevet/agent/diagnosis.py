"""Finds, for `doctor`, what is valid in a configuration but will not do what its author meant."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from nodevet.agent.handle import Remark, RemarkLevel
from nodevet.agent.mirror import forgets_at_boot
from nodevet.agent.runner import RETRY
from nodevet.agent.server.nvrx import DEADLINE
from nodevet.agent.settings import Settings
from nodevet.checks import Check
from nodevet.config import Duration, suggest
from nodevet.config.trust import find_trust_problem
from nodevet.errors import BadInput
from nodevet.host import Host, Hung, Unreadable, boot, mounts
from nodevet.model import Mode
from nodevet.model.text import counted


async def examine(settings: Settings) -> list[Remark]:
    remarks = list(_examine_settings(settings))
    with contextlib.closing(Host(settings.agent.root)) as host, contextlib.closing(Host()) as here:
        remarks += _examine_agent(settings, host)
        if os.geteuid() == 0 and await forgets_at_boot(settings.agent):
            advice = "a reboot forgets every fault; put it on a disk, or set agent.mirror to shared storage"
            remarks.append(Remark(RemarkLevel.WARNING, "agent.state_dir", advice))
        remarks += await _examine_state_dir(settings.agent.state_dir, here.within(5))
        for found in await asyncio.gather(*(_examine_check(*each, host) for each in settings.checks.items())):
            remarks += found
    return remarks


async def examine_for_other_node(settings: Settings) -> list[Remark]:
    """Like `examine`, but this machine is not the node. What it lacks, such as a script, the node may have."""
    remarks = list(_examine_settings(settings))
    with contextlib.closing(Host()) as host:
        for found in await asyncio.gather(*(_examine_check(*each, host) for each in settings.checks.items())):
            remarks += (
                Remark(RemarkLevel.WARNING, each.about, f"on this machine: {each.message}")
                if each.level is RemarkLevel.PROBLEM
                else each
                for each in found
            )
    return remarks


def _examine_settings(settings: Settings) -> Iterator[Remark]:
    files = ", ".join(map(str, settings.files)) or "no file, so the defaults serve"
    checks = counted(len(settings.checks), "check")
    yield Remark(RemarkLevel.OK, "configuration", f"{files}; {checks} on {settings.agent.node}")
    if not settings.checks:
        yield Remark(RemarkLevel.WARNING, "checks", "there are none, so this node is always healthy")
    if settings.agent.mode is Mode.OBSERVE:
        yield Remark(RemarkLevel.WARNING, "agent.mode", "in observe mode, work starts whatever the faults")
    if (mirror := str(settings.agent.mirror or "")) and "{node}" not in mirror and settings.agent.node not in mirror:
        yield Remark(RemarkLevel.WARNING, "agent.mirror", "each node needs a file of its own; put {node} into the path")


def _examine_agent(settings: Settings, host: Host) -> Iterator[Remark]:
    if not boot.boot_id(host):
        advice = f"no boot id under {host.path('/proc')}, so reboots go unnoticed"
        yield Remark(RemarkLevel.WARNING, "agent.root", advice)
    if settings.tls:
        try:
            settings.tls.context(server=True)
        except BadInput as error:
            yield Remark(RemarkLevel.PROBLEM, "tls", str(error))
    yield from _examine_folder("agent.state_dir", settings.agent.state_dir)
    if not settings.agent.endpoint.host:
        yield from _examine_folder("agent.endpoint", Path(settings.agent.endpoint.path).parent)


def _examine_folder(key: str, folder: Path) -> Iterator[Remark]:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        may_be_for_root = os.geteuid() and existing.is_dir()
        level = RemarkLevel.WARNING if may_be_for_root else RemarkLevel.PROBLEM
        yield Remark(level, key, f"this user cannot create files in {existing}")
    elif existing == folder and os.geteuid() == 0 and (why := find_trust_problem(str(folder))):
        yield Remark(RemarkLevel.WARNING, key, why)


async def _examine_state_dir(folder: Path, host: Host) -> list[Remark]:
    with contextlib.suppress(Unreadable):
        mount = await mounts.find_mount(host, os.path.realpath(folder))
        if mount and mount.network:
            advice = f"it is on {mount.type}, which other nodes share and which can hang; use a local disk"
            return [Remark(RemarkLevel.WARNING, "agent.state_dir", advice)]
    return []


async def _examine_check(name: str, check: Check, host: Host) -> list[Remark]:
    about, remarks = f"checks.{name}", []
    try:
        problem = await check.preflight(host.within(min(check.timeout, 5)))
    except (Hung, Unreadable, OSError) as error:
        problem = f"cannot look at it: {str(error) or 'no answer'}"
    if problem:
        remarks.append(Remark(RemarkLevel.PROBLEM, about, problem))
    remarks += (Remark(RemarkLevel.WARNING, about, advice) for advice in _examine_codes(check))
    longest = Duration(check.fail_after * (check.timeout + RETRY) - RETRY)
    if longest > DEADLINE and not check.deep and not check.has_generous_timeout:
        advice = f"its tries can take {longest}, but NVRx is answered after {DEADLINE:g}s; shorten it, or make it deep"
        remarks.append(Remark(RemarkLevel.WARNING, about, advice))
    if check.kind == "mount" and str(getattr(check, "path", "")).startswith(("/run/user/", "/run/media/", "/media/")):
        advice = "this mount belongs to a login session, and goes when that ends"
        remarks.append(Remark(RemarkLevel.WARNING, about, advice))
    return remarks


def _examine_codes(check: Check) -> Iterator[str]:
    if check.codes and (known := check.known_codes()):
        for code in (code for code in check.codes if known.isdisjoint((code, re.sub(r"-\d+$", "-N", code)))):
            hint = suggest(code, known)
            yield f"it never gives the code {code}" + f"; {hint}" * hint.startswith("did")


def merge_repeats(remarks: Iterable[Remark]) -> list[Remark]:
    """Makes one remark of those that say the same about several checks, such as each line of an nhc.conf."""
    alike: dict[tuple[object, ...], list[Remark]] = {}
    for remark in remarks:
        about = "checks" if remark.about.startswith("checks.") else remark.about
        alike.setdefault((remark.level, about, re.sub(r"\bline \d+ of ", "", remark.message)), []).append(remark)
    merged = []
    for first, *others in alike.values():
        names = list(dict.fromkeys(each.about.removeprefix("checks.") for each in others if each.about != first.about))
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        merged.append(Remark(first.level, first.about, first.message + (listed and f" (also for {listed})")))
    return merged

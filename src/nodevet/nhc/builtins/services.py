"""Checks of whether a daemon runs."""

import asyncio
import os
import shlex
from collections import defaultdict

from nodevet.errors import BadInput
from nodevet.host import Host, Unreadable, ps
from nodevet.nhc import match
from nodevet.nhc.builtins import acting
from nodevet.nhc.call import BuiltinCall, Message


async def check_ps_service(call: BuiltinCall) -> None:
    found, rest = call.flags()
    flags = dict(found)
    if not rest or not rest[0]:
        raise BadInput("Service name required.")
    service, user = rest[0], flags.get("u", "")
    daemon = flags.get("d") or service
    pattern = flags.get("m") or f"*{daemon}"
    call.subject = f"service:{service}"
    test, unwanted = match.compiled(pattern), bool("k" in flags or "s" in flags or flags.get("E"))

    def fits(first: str) -> bool:
        # OpenSSH and others retitle themselves `name: ...`. That may save a node, but never gets a process killed.
        return test(first) or (first.endswith(":") and not unwanted and pattern[0] != "!" and test(first[:-1]))

    running = await (_find_processes(call, test) if "f" in flags else _find_processes(call, fits, whole=False))
    pids = await acting.filter_by_owner(call, running, user)
    owner = (await ps.user_names(call.host, [int(user)]))[int(user)] if user.isdecimal() else user
    detail = f"Service {service} (process {daemon}) {_owned_by(owner)}"
    present = Message(f"{detail}running", f"Service {service} running")
    absent = Message(f"{detail}not running", f"Service {service} not running")
    if unwanted and pids:
        await _handle_unwanted(call, flags, service, pids[0], present)
    elif not unwanted and not pids:
        # For 0, and for a number that has no name, NHC takes any owner.
        if running and user.isdecimal() and owner in ("root", user):
            call.warn(absent + "; another user's is")
            return
        await _require_visible(call, pattern, user, whole="f" in flags)
        await _handle_missing(call, flags, service, absent)


async def check_ps_daemon(call: BuiltinCall) -> None:
    text, user = _text_and_user(call)
    pids = await _find_processes(call, match.glob(f"*{text}*")) if text else []
    if user:
        owners = await ps.owners(call.host, pids)
        names = await ps.user_names(call.host, owners.values())
        pids = [pid for pid, uid in owners.items() if names[uid] == user]
    if not pids:
        await _require_visible(call, text, user, whole=" " in text)
        raise call.die(Message(f"Process {text} {_owned_by(user)}not running", "A required process is not running"))


async def check_ps_blacklist(call: BuiltinCall) -> None:
    text, user = _text_and_user(call)
    if not text:
        call.warn("there is no process to look for")
    elif await acting.filter_by_owner(call, await _find_processes(call, match.glob(f"*{text}*")), user):
        raise call.die(Message(f"Process {text} {_owned_by(user)}running", "A forbidden process is running"))


def _text_and_user(call: BuiltinCall) -> tuple[str, str]:
    name, user, arguments = call.padded_args(3)
    return f"{name} {arguments}" if arguments else name, user


def _owned_by(user: str) -> str:
    return user and f"owned by {user} "


async def _find_processes(call: BuiltinCall, fits: match.Test, whole: bool = True) -> list[int]:
    """The processes whose command line, or its first word, fits. Each distinct text is tested once."""
    holders = await call.host.once(_by_title if whole else _by_first_word)
    fitting = [*filter(fits, holders)]
    # Given with -e, the line is in our own command line.
    ours = await ps.ancestry(call.host, os.getpid()) if any(call.name in text for text in fitting) else ()
    return sorted(pid for text in fitting for pid in holders[text] if pid not in ours or call.name not in text)


async def _by_title(host: Host) -> dict[str, list[int]]:
    holders = defaultdict(list)
    for pid, title in (await ps.titles(host)).lines.items():
        holders[title].append(pid)
    return holders


async def _by_first_word(host: Host) -> dict[str, list[int]]:
    holders = defaultdict[str, list[int]](list)
    for title, pids in (await host.once(_by_title)).items():
        holders[title.partition(" ")[0]] += pids
    return holders


async def _require_visible(call: BuiltinCall, pattern: str, user: str, whole: bool) -> None:
    """Raises `Unreadable` if a process that seems missing may only be hidden or unreadable."""
    from nodevet.host import processes  # a run that passes never needs it

    lines, stuck = await ps.titles(call.host)
    for pid in await acting.filter_by_owner(call, stuck, user):
        if lines[pid] in pattern or (whole and user):
            raise Unreadable(f"the command line of {lines[pid]} ({pid}) cannot be read in time")
    if 1 not in lines and await processes.hidden(call.host):
        raise Unreadable(Message("cannot see other users' processes: /proc has hidepid; run as root"))


async def _handle_missing(call: BuiltinCall, flags: dict[str, str], service: str, detail: str) -> None:
    control = _service_command(call, service)
    actions = {
        "S": ("start", f"{control} start"),
        "r": ("restart", f"{control} restart"),
        "c": ("cycle", f"{control} stop; sleep 2; {control} start"),
        "e": (f'"{flags.get("e")}"', flags.get("e", "")),
    }
    name, command = next((action for letter, action in actions.items() if letter in flags), ("", ""))
    if command and call.acts:
        if "v" not in flags and "V" not in flags:
            call.start(command)
            detail += f"; {name} in progress"
        elif not await acting.run_action(call, command):
            detail += f"; {name} failed"
        elif "V" in flags and not await acting.run_action(call, f"{control} status"):
            detail += f"; {name} succeeded, but the service's status is bad"
        else:
            call.notes.append(f"{call.name}:  {detail}; {name} succeeded")
            return
    acting.fail_or_warn(call, detail, "0" not in flags)


async def _handle_unwanted(call: BuiltinCall, flags: dict[str, str], service: str, pid: int, detail: str) -> None:
    waits, ended = "v" in flags or "V" in flags, False
    name, command = ("stop", f"{_service_command(call, service)} stop") if "s" in flags else ("", flags.get("E", ""))
    name = name or f'"{command}"'
    if call.acts and "k" in flags:
        killed, outcome = await acting.kill(call, pid)
        detail += outcome
        ended = waits and killed
    elif call.acts and waits:
        ended = await acting.run_action(call, command)
        detail += f"; {name} {'succeeded' if ended else 'failed'}"
    elif call.acts:
        call.start(command)
        detail += f"; {name} in progress"
    if ended and "V" in flags and not (ended := await _ends_soon(call, pid)):
        detail += ", but it still runs"
    if ended:
        call.notes.append(f"{call.name}:  {detail}")
    else:
        acting.fail_or_warn(call, detail, "0" not in flags)


async def _ends_soon(call: BuiltinCall, pid: int) -> bool:
    """Whether the process ends within a second. Even a killed one takes a moment."""
    for _ in range(20):
        if not await ps.stats(call.host, [pid]):
            return True
        await asyncio.sleep(0.05)
    return False


def _service_command(call: BuiltinCall, service: str) -> str:
    return shlex.join([call.variables.get("NODEVET_SERVICE", "/sbin/service"), service])

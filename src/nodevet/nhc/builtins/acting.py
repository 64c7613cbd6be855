"""What the checks on processes and sockets share: who a system user is, and what is done about a finding."""

import asyncio
import re
from collections.abc import Sequence

from nodevet.host import Host, Hung, file_probes, ps
from nodevet.nhc import amounts, match
from nodevet.nhc.call import BuiltinCall, Message
from nodevet.runtime.threads import in_thread


def fail_or_warn(call: BuiltinCall, detail: str, fatal: bool, status: int = 1) -> None:
    if fatal:
        raise call.die(detail, min(status, 255))
    call.warn(detail + " (non-fatal)")


async def take_actions(call: BuiltinCall, actions: list[str], findings: Sequence[tuple[int, str]]) -> None:
    """Takes the actions in their order, for each process and what is wrong with it."""
    for word in set(actions) - {"log", "syslog", "die", "kill", "ignore"}:
        call.warn(Message(f'there is no action "{word}"', "it names an action that does not exist"))
    for pid, detail in findings:
        for action in actions or ["die"]:
            if action == "ignore":
                break
            if action == "die":
                raise call.die(detail)
            if action in ("log", "syslog"):
                call.warn(detail)
            elif action == "kill" and pid:
                call.warn(detail + (await kill(call, pid))[1])


async def kill(call: BuiltinCall, pid: int) -> tuple[bool, str]:
    """Kills a process, if actions are allowed. Gives whether it did, and the end of a message that says so."""
    if not call.acts:
        return False, ""
    try:
        await ps.act(call.host, pid)
    except ps.ProcessSpared as why:
        return False, f"; did not kill process ID {pid}: {why}"
    return True, f"; killed process ID {pid} (SIGKILL)"


async def run_action(call: BuiltinCall, command: str) -> bool:
    """Runs an action to its end, and gives whether it succeeded. What it leaves running lives on."""
    action = call.start(command)
    try:
        async with asyncio.timeout_at(call.host.deadline):
            return await in_thread(action.wait) == 0
    except TimeoutError:
        raise Hung("") from None


async def filter_by_owner(call: BuiltinCall, pids: list[int], user: str) -> list[int]:
    """The processes whose owner fits a match string or has that number."""
    if not user or not pids:
        return pids
    owners = await ps.owners(call.host, pids)
    if user.isdecimal():
        return [pid for pid, uid in owners.items() if uid == int(user)]
    names = await ps.user_names(call.host, owners.values())
    fitting = {uid for uid in set(owners.values()) if match.matches(names[uid], user)}
    return [pid for pid, uid in owners.items() if uid in fitting]


async def last_system_uid(call: BuiltinCall) -> int:
    given = call.variables.get("MAX_SYS_UID")
    return amounts.number(given) if given else await call.host.once(_login_defs)


async def _login_defs(host: Host) -> int:
    text = await host.probe("login.defs", file_probes.read_text, host.path("/etc/login.defs"))
    found = dict(re.findall(r"^[ \t]*(SYS_UID_MAX|UID_MIN)[ \t]+([0-9]+)", text or "", re.MULTILINE))
    return int(found.get("SYS_UID_MAX") or int(found.get("UID_MIN", 100)) - 1)

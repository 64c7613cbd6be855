"""Checks for users' processes that no job accounts for."""

from nodevet.host import Unreadable, ps
from nodevet.nhc import match, site
from nodevet.nhc.builtins import acting, commands
from nodevet.nhc.call import PATH, BuiltinCall, Message

SQUEUE_SECONDS = 10


async def check_ps_unauth_users(call: BuiltinCall) -> None:
    owners, actions = await _unexcused_processes(call)
    working = await _job_owners(call) if owners else set()
    await _report(call, actions, {pid: uid for pid, uid in owners.items() if uid not in working}, "unauthorized")


async def check_ps_userproc_lineage(call: BuiltinCall) -> None:
    if not (pattern := call.variables.get("RM_DAEMON_MATCH")):
        if (manager := await _find_manager(call)) not in site.JOB_DAEMONS:
            raise Unreadable(Message("no resource manager was found"))
        pattern = rf"/\b({site.JOB_DAEMONS[manager]})\b/"
    owners, actions = await _unexcused_processes(call)
    (lines, stuck), stats, test = await ps.titles(call.host), await ps.stats(call.host), match.compiled(pattern)
    daemons = set(filter(test, set(lines.values())))

    def is_rogue(pid: int) -> bool:
        seen = {pid}
        if pid not in stats or test(lines[pid].partition(" ")[0]):
            return False
        while (pid := stats[pid].parent) and pid not in seen:
            # An ancestor that has just ended, or that can't be read, leaves the question open.
            if pid not in stats or pid not in lines or pid in stuck or lines[pid] in daemons:
                return False
            seen.add(pid)
        return True

    await _report(call, actions, {pid: uid for pid, uid in owners.items() if is_rogue(pid)}, "rogue")


async def _unexcused_processes(call: BuiltinCall) -> tuple[dict[int, int], list[str]]:
    """The processes, with their owners, that neither the line nor the variables excuse; and the actions."""
    found, actions = call.flags()
    ignored = {letter: " ".join(value for each, value in found if each == letter) for letter in "cunp"}
    lines, last = (await ps.titles(call.host)).lines, await acting.last_system_uid(call)
    owners = {pid: uid for pid, uid in (await ps.owners(call.host, list(lines))).items() if uid > last}
    names = await ps.user_names(call.host, owners.values())
    allowed = call.variables.get("NHC_AUTH_USERS", "root nobody").replace(",", " ").split()

    def is_excused(pid: int, uid: int) -> bool:
        values = {"c": lines[pid].partition(" ")[0], "u": str(uid), "n": names[uid], "p": str(pid)}
        return names[uid] in allowed or any(value and value in ignored[letter] for letter, value in values.items())

    return {pid: uid for pid, uid in owners.items() if not is_excused(pid, uid)}, actions


async def _report(call: BuiltinCall, actions: list[str], owners: dict[int, int], label: str) -> None:
    lines, names = (await ps.titles(call.host)).lines, await ps.user_names(call.host, owners.values())
    findings = []
    for pid in await ps.stats(call.host, list(owners)):  # its job may have ended while we asked
        detail = f'{names[owners[pid]]}\'s "{lines[pid].partition(" ")[0]}" process is {label}. (PID {pid})'
        findings.append((pid, Message(detail, f"Process {pid} is {label}.")))
    await acting.take_actions(call, actions, findings)


async def _find_manager(call: BuiltinCall) -> str | None:
    if given := call.variables.get("NHC_RM"):
        return given
    for program, name in site.MANAGER_BY_PROGRAM.items():
        if await call.host.which(program, call.variables.get("PATH", PATH)):
            return name
    return None


async def _job_owners(call: BuiltinCall) -> set[int]:
    """The users who have a job here, by number, which needs no name service."""
    unknown = "it is not known whose jobs run here"
    if await _find_manager(call) != "slurm":
        raise Unreadable(Message(f"{unknown}: only Slurm can be asked; try check_ps_userproc_lineage"))
    squeue, node = call.variables.get("SLURM_SQUEUE", "squeue"), call.variables.get("HOSTNAME_S")
    # Its own variables, such as SQUEUE_USERS, would hide jobs.
    unset = [f"--unset={name}" for name in call.variables.environment if name.startswith("SQUEUE_")]
    left = call.host.deadline - call.host.within(0).deadline
    argv = ["env", *unset, squeue, "-h", "-a", "-w", node, "-o", "%U"]
    done = await commands.run(call, argv, min(SQUEUE_SECONDS, left / 2))
    if not done:
        raise Unreadable(Message(f"{unknown}: squeue gave no answer in time"))
    if done.status or done.is_cut or "error" in done.stderr or not all(map(str.isdecimal, done.stdout.split())):
        said = (done.stderr or done.stdout).strip().rpartition("\n")[2][:200]
        raise Unreadable(Message(f"{unknown}: {said or f'squeue returned {done.status}'}", f"{unknown}: squeue failed"))
    return set(map(int, done.stdout.split()))

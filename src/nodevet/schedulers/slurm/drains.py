"""Pure functions that decide when to drain and resume a node. The agent and the hooks share them."""

from collections.abc import Collection

from nodevet import policy
from nodevet.model import AGENT, MIRROR_UNREAD, ClearsOn, Decision, Fault, Granted, Refused, Verdict, one_line
from nodevet.model.holds import HELD
from nodevet.schedulers.slurm.drain_steps import NO_REASON, DrainStep, drain_step, resume_step, taken_out_by_other
from nodevet.schedulers.slurm.ownership import PREFIX, REBOOT_ISSUED, has_stale_reason, is_ours
from nodevet.schedulers.slurm.state import SlurmJob, SlurmNode

STARTING = f"{PREFIX} starting"
HELD_FOR = f"{PREFIX} {HELD}"  # then the kind of the hold
MARK = " [needs repair]"  # tells an agent that has lost its state that passing checks prove nothing
INHERITED = "inherited-drain"  # the code of the fault that stands for such a drain
_REBOOT_REASON = "; to be rebooted for: "
_INVALID = "Slurm refuses the node's registration"
_CLEARS_BY_ITSELF = (ClearsOn.PASSES, ClearsOn.RECOVERY, ClearsOn.EXPIRY)


def drain_reason(verdict: Verdict, deep: Collection[str] = (), *, counted: bool = False) -> str:
    """The Reason that Slurm should show, which is empty for a node in service. `deep` names the deep checks.

    With `counted`, it is the reason to refuse a job that Slurm has placed here already.
    """
    if not isinstance(answer := policy.admit(verdict, counted=counted), Refused):
        return ""
    faults, hold = [fault for fault in verdict.faults if fault.stops_work], verdict.closing_hold
    if not faults and (not verdict.maintenance or verdict.maintenance.admits_jobs):
        # A job that has woken the node comes first, and the hold waits for it.
        return f"{PREFIX} {hold.summary}" if hold and not (verdict.starting and hold.waiting) else STARTING
    text = answer.reason if faults else "in maintenance"
    text = one_line(text.replace('"', "'"), 180).replace(MARK.strip(), "(needs repair)")
    text = text.replace(REBOOT_ISSUED, "reboot-issued")
    return f"{PREFIX} {text}{MARK if any(_needs_repair(fault, deep) for fault in faults) else ''}"


def _needs_repair(fault: Fault, deep: Collection[str]) -> bool:
    return fault.check in deep or (fault.clears_on not in _CLEARS_BY_ITSELF and fault.code != MIRROR_UNREAD)


def has_agent_fault(verdict: Verdict, code: str) -> bool:
    return any((fault.check, fault.code) == (AGENT, code) for fault in verdict.faults)


def is_marked(node: SlurmNode) -> bool:
    return is_ours(node) and MARK in node.reason


def may_return(node: SlurmNode) -> bool:
    """Whether Slurm may put the node into service by itself, as soon as its slurmd registers."""
    return (
        node.has("reboot_issued") or node.waking or (node.has("down") and not node.has("drain") and not is_ours(node))
    )


def decide(node: SlurmNode, reason: str, *, refusing_job: bool = False) -> DrainStep:
    """The step that makes Slurm show the `reason` that `drain_reason` gave, as far as that is up to us."""
    if not is_ours(node) and node.out:
        return DrainStep(taken_out_by_other(node))
    if node.has("future"):
        return DrainStep("the node is not in service yet")
    if reason:
        return _drain(node, reason, refusing_job)
    if not node.out:
        return forget_step(node) if has_stale_reason(node) else DrainStep("the node is in service")
    if node.rebooting:
        return DrainStep("a reboot is pending, which a resume would cancel")
    if node.has("invalid_reg"):
        return DrainStep(_INVALID)
    if node.has("down") and node.has("not_responding"):
        return DrainStep("slurmd does not answer")
    if node.has("power_down"):
        return DrainStep("the node is to be powered down, which lifts the drain")
    return resume_step(node)


def _drain(node: SlurmNode, reason: str, refusing_job: bool) -> DrainStep:
    if node.has("powering_down"):  # a shutdown fails checks, and then nobody is there to lift the drain
        return DrainStep("the node is powering down")
    # Such a job woke the node. A drain ends it while the node powers up, and a resume can while its Prolog waits.
    has_job = node.has("allocated", "mixed") and not node.out and not refusing_job
    if (reason == STARTING and (node.waking or has_job)) or (reason.startswith(HELD_FOR) and node.waking):
        return DrainStep("the node is starting for a job")
    if node.adopted and node.has("invalid_reg"):  # its reason says more than ours would
        return DrainStep(_INVALID)
    if node.rebooting and (theirs := _reboot_reason(node)):
        reason += _REBOOT_REASON + one_line(theirs.replace('"', "'"), 80)  # a plain reboot's reason drains nothing
    if node.has("drain") and node.reason == reason:
        return DrainStep("the node is drained already")
    if node.has("reboot_issued") and node.has("drain"):
        return DrainStep("the node is drained, and rebooting")
    return drain_step(reason, reason.removeprefix(PREFIX).strip())


def lift(node: SlurmNode) -> DrainStep:
    """The step that removes our drain and our reason at once, and leaves what Slurm or others have done."""
    if not is_ours(node):
        return forget_step(node) if node.reason.startswith(PREFIX) else DrainStep("the node has no drain of ours")
    if node.has("invalid_reg"):  # Slurm keeps such a node drained itself
        return DrainStep(_INVALID, () if node.adopted else ("reason=Invalid registration",))
    if node.has("power_down"):
        return DrainStep("left the drain to the power down", ("reason=POWER_DOWN_ASAP",))
    if node.rebooting:  # unlike `resume`, this doesn't cancel it
        return DrainStep("lifted the drain", ("state=undrain", f"reason={_reboot_reason(node) or 'reboot requested'}"))
    if node.has("down") and (node.has("not_responding") or "reboot timed out" not in node.reason):
        # The `down` is Slurm's, and with this reason `ReturnToService` decides on it.
        return DrainStep("lifted the drain", ("state=undrain", "reason=Not responding"))
    return resume_step(node)


def _reboot_reason(node: SlurmNode) -> str:
    return node.reason.partition(_REBOOT_REASON)[2] if node.reason.startswith(PREFIX) else node.reason


def forget_step(node: SlurmNode) -> DrainStep:
    """Takes our words out of a reason that has outlasted its drain, and keeps what Slurm has appended to them."""
    appended = node.reason.rpartition(" : ")[2] if node.out and " : " in node.reason else ""
    return DrainStep("removed the last drain's reason", (f"reason={appended or _reboot_reason(node) or NO_REASON}",))


def restore_drain(node: SlurmNode) -> tuple[str, ...]:
    """The changes that put our drain back if Slurm has dropped it, with the reason as it is."""
    # Before 23.11, a reboot that outlasts `ResumeTimeout` turns a drain into a bare `down`, which Slurm may lift.
    lapsed = is_ours(node) and not node.has("drain") and not node.rebooting
    return ("state=drain", f"reason={node.reason}") if lapsed else ()


def may_repair(node: SlurmNode, jobs: Collection[SlurmJob]) -> Decision:
    if node.rebooting:
        return Refused("a reboot is pending in Slurm")
    if node.out and not is_ours(node):
        return Refused(taken_out_by_other(node))
    if not node.has("drain"):
        return Refused("the node is not drained yet")
    if REBOOT_ISSUED in node.reason:
        return Refused("the drain's reason is not renewed since the last reboot")
    if jobs or node.has("allocated", "mixed", "completing"):
        return Refused(f"the node still holds {f'job {next(iter(jobs)).id}' if len(jobs) == 1 else 'jobs'}")
    return Granted()

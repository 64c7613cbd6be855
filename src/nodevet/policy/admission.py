"""Decides from the verdict whether a job may start or go on, given the names of its GPUs."""

import re
from collections.abc import Collection, Sequence

from nodevet.model import Decision, Fault, Gpu, Granted, HoldKind, Refused, Scope, Spell, State, Subject, Verdict

GpuNames = Collection[str | int] | None  # as `subjects_of` reads them; None means all


def may_start(verdict: Verdict, gpus: GpuNames = None) -> bool:
    """Whether work may start on these GPUs, given by index, UUID or PCI address. None means all."""
    return bool(admit(verdict, gpus))


def admit(verdict: Verdict, gpus: GpuNames = None, *, counted: bool = False) -> Decision:
    """Like `may_start`, with the reason for a refusal.

    `counted` work is part of a job that the scheduler has placed here already. A test waits for it, and lets it pass.
    """
    if faults := obstacles(verdict, gpus):
        return Refused(f"{faults[0].check}: {faults[0].message}")
    if verdict.state not in (State.PENDING, State.UNHEALTHY):
        return Granted()
    closed, hold = verdict.maintenance and not verdict.maintenance.admits_jobs, verdict.closing_hold
    if verdict.state is State.PENDING and (closed or verdict.starting or not hold):
        return Refused(verdict.reason)
    if closed or verdict.starting:  # another GPU's fault hides that the node is pending
        return Refused("in maintenance" if closed else "starting")
    if hold and not (counted and hold.waiting):
        used = subjects_of(verdict, gpus)
        if used is None or not hold.subjects or used.intersection(hold.subjects):
            return Refused(hold.sentence)
    # A hold of a kind that only a newer release knows is read as maintenance.
    unknown = [h for h in verdict.holds if h.kind is HoldKind.MAINTENANCE and not h.admits_jobs]
    return Refused("held") if unknown else Granted()


def obstacles(verdict: Verdict, gpus: GpuNames = None) -> list[Fault]:
    """The faults that keep work off these GPUs."""
    subjects = subjects_of(verdict, gpus)
    return [fault for fault in verdict.faults if fault.stops_work and affects(fault, subjects)]


def disruptions(verdict: Verdict, gpus: GpuNames = None) -> list[Fault]:
    """The faults that running work should be taken away from. A shared fault is not: it is as bad elsewhere."""
    return [fault for fault in obstacles(verdict, gpus) if not fault.shared]


def evictions(verdict: Verdict, gpus: GpuNames = None) -> list[Fault]:
    """The faults for which a scheduler may end other people's jobs. A script that misfires everywhere is none."""
    return [] if verdict.maintenance else [fault for fault in disruptions(verdict, gpus) if fault.evicts]


def affects(fault: Fault | Spell, subjects: Collection[str] | None) -> bool:
    """Whether the fault affects a job that has these devices."""
    if fault.scope is Scope.NODE or subjects is None or fault.subject in subjects:
        return True
    # The list always has all of the job's GPUs. Of a kind that it doesn't mention, the job may have any device.
    kind = fault.subject.partition(":")[0]
    return kind != "gpu" and not any(subject.startswith(f"{kind}:") for subject in subjects)


def subjects_of(verdict: Verdict, gpus: GpuNames) -> set[str] | None:
    """The subjects of a job's devices. None means all, which is also the safe reading of a name that fits none.

    A name is a subject, a PCI address, or an entry of CUDA_, ROCR_ or NVIDIA_VISIBLE_DEVICES.
    """
    if gpus is None:
        return None
    matches = [_match_name(str(name).strip(), verdict.gpus) for name in gpus]
    return set().union(*matches) if all(matches) else None


def _match_name(name: str, gpus: Sequence[Gpu]) -> set[str]:
    """The subjects of all devices that one name may mean."""
    for subject in Subject.parse(name), Subject.gpu(name):
        if Subject.abilities(subject).allocatable:
            return {subject}
    name = re.sub(r"^(gpu:|[\w.-]+/gpu=)", "", name.lower())  # the second is CDI's, as in nvidia.com/gpu=0
    if index := re.fullmatch(r"([0-9]+)(:[0-9])?", name):  # 0:1 is a MIG device of GPU 0
        # Two can share an index: a lost GPU keeps its own, while those after it move down.
        subjects = {gpu.subject for gpu in gpus if str(gpu.index) == index[1]}
        # Beside NVIDIA's GPUs, AMD's have no index here, so the number may as well be ROCm's for any of them.
        amd = {gpu.subject for gpu in gpus if re.fullmatch(r"GPU-[0-9a-f]{16}", gpu.uuid)}
        return subjects | amd if subjects - amd else subjects
    if name.startswith("mig-gpu-"):  # MIG-GPU-uuid/1/0 names its GPU; the newer MIG-uuid is an alias
        name = name.removeprefix("mig-").partition("/")[0]
    exact = {gpu.subject for gpu in gpus if name and name in map(str.lower, (gpu.uuid, *gpu.aliases))}
    if exact or not re.match(r"gpu-.", name):
        return exact
    return {gpu.subject for gpu in gpus if gpu.uuid.lower().startswith(name)}

"""Works out what enforcing would do to the Node, for the label and the annotation of observe mode."""

from typing import NamedTuple

from msgspec.structs import replace

from nodevet import policy
from nodevet.model import Remedy, Verdict
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import health_of, taint_for
from nodevet.schedulers.kubernetes.replacement import find_reason_to_replace


class Preview(NamedTuple):
    """The values of the label and of the annotation. None removes one."""

    would_taint: str | None = None
    would_do: str | None = None


def preview_of(verdict: Verdict, options: KubernetesOptions, repairs: bool = False) -> Preview:
    """What is held back because the agent, or one check, only observes. `repairs` says whether repair is on."""
    if any(fault.capped for fault in verdict.faults) and not verdict.observed_faults:
        return Preview()  # the hub holds that back, and not observe mode
    faults = tuple(replace(fault, observed=False) for fault in verdict.faults)
    enforced = replace(verdict, state=verdict.would_be or verdict.state, faults=faults)
    spared = tuple(new for new, old in zip(faults, verdict.faults, strict=True) if new.stops_work and old.observed)
    gpus = [gpu.subject for gpu in verdict.gpus]  # with `dra_only`, each would get a device taint
    key, label, actions = taint_for(enforced, options, tainted_gpus=gpus), None, []
    if key and key != taint_for(verdict, options, tainted_gpus=gpus):
        label = "unhealthy" if key == options.taint else "pending"
        actions.append(f"taint the node with {key}")
    elif spared and key != options.taint:
        actions.append(f"withhold {', '.join(sorted({fault.subject for fault in spared}))}")
    if options.evict and policy.evictions(replace(enforced, faults=spared)):
        actions.append("evict the pods that the fault hits")
    if repairs and any(fault.remedy in (Remedy.RESET_GPU, Remedy.REBOOT) for fault in spared):
        actions.append("repair it")
    if options.replace_condition and find_reason_to_replace(replace(enforced, faults=spared), repairs):
        actions.append("have the node replaced")
    if not actions:
        return Preview()
    if spared:
        why = health_of(replace(enforced, faults=spared)).message
    else:
        why = "the node is in maintenance" if verdict.maintenance else "the node has not passed since it started"
    return Preview(label, ",\nand ".join(actions) + f"\nbecause {why}")  # `kubectl describe` cuts each line short

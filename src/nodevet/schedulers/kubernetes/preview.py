"""Works out what enforcing would do to the Node, for the label and the annotation of observe mode."""

from typing import NamedTuple

from msgspec.structs import replace

from nodevet import policy
from nodevet.model import Verdict
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.patches import health_of, taint_for


class Preview(NamedTuple):
    """The values of the label and of the annotation. None removes one."""

    would_taint: str | None = None
    would_do: str | None = None


def preview_of(verdict: Verdict, options: KubernetesOptions) -> Preview:
    """What is held back because the agent, or one check, only observes."""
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
    if not actions:
        return Preview()
    if spared:
        why = health_of(replace(enforced, faults=spared)).message
    else:
        why = "the node is in maintenance" if verdict.maintenance else "the node has not passed since it started"
    return Preview(label, f"{', and '.join(actions)}\nbecause {why}")  # `kubectl describe` cuts each line short

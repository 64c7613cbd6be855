"""Tells our drain from somebody else's. Slurm keeps only a reason, and rewrites it."""

import re

from nodevet.schedulers.slurm import traces
from nodevet.schedulers.slurm.state import SlurmNode

PREFIX = "nodevet:"
REBOOT_ISSUED = "reboot issued"  # Slurm appends it at a reboot, but replaces a whole reason that has it already
# From 23.02, a registration that Slurm refuses replaces the reason of a drained node with one of these.
_REFUSED_REGISTRATION = re.compile(
    r"gres/\S+ |Low (RealMemory|TmpDisk|CPUs|socket\*core\*thread count)( \(|,| : |$)|CoreSpec differ"
    r"|Reported active features \(|Could not unpack gres data|RestrictedCoresPerGPU[=:]"
)


def adopt(node: SlurmNode, *, refused_at: float = 0, drained: bool = False) -> SlurmNode:
    """Marks a drain as ours although its reason is Slurm's, if we caused it.

    `refused_at` is when our Prolog last refused a job. `drained` says that the drain was ours when we last saw it.
    """
    prolog_error = refused_at and node.reason == "Prolog error" and -5 <= node.since - refused_at <= 30
    overwritten = drained and _REFUSED_REGISTRATION.match(node.reason)
    return node._replace(adopted=True) if node.has("drain") and (prolog_error or overwritten) else node


def adopt_by_traces(node: SlurmNode, socket: str, *, drained: bool = False) -> SlurmNode:
    """Like `adopt`, with what the agent and the hooks have left beside this socket since the boot."""
    drained = drained or bool(traces.time_of(socket, traces.OUR_DRAIN))
    return adopt(node, refused_at=traces.time_of(socket, traces.REFUSED), drained=drained)


def remember(socket: str, drained: bool) -> None:
    """Notes for `adopt_by_traces` whether the node has our drain now."""
    (traces.leave if drained else traces.erase)(socket, traces.OUR_DRAIN)


def is_ours(node: SlurmNode, prefix: str = PREFIX) -> bool:
    """Whether we took the node out of service."""
    if node.adopted:
        return True
    if not node.reason.startswith(prefix):
        return False
    if node.has("down") and node.reason.endswith(f"{REBOOT_ISSUED} : reboot complete"):
        return False  # somebody asked for `nextstate=down`
    # We never set a node down. Without the drain, our reason is left over from a resume, or from a slow reboot.
    return node.has("drain", "fail") or (node.has("down") and "reboot timed out" in node.reason)


def has_stale_reason(node: SlurmNode, prefix: str = PREFIX) -> bool:
    """Whether our reason has outlasted its drain, as it does from 23.11 on a cluster with no accounting."""
    return node.reason.startswith(prefix) and not node.out

"""How long a test of an allocation should take, and what fits into a preflight."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodevet.host.workload import TERM_GRACE
from nodevet.jobs.testing.orders import PairLink
from nodevet.model import Subject

# All in seconds. Those for GPUs are estimates.
PREFLIGHT = 30.0
OWN_TESTS = 12.0  # the most that a node's brief tests plan
LEAST_FOR_SCRIPTS = 3.0  # so that a quick one runs even if the other tests took longer than planned
PROBE_START = 3.0  # importing PyTorch, whose files the node's own test has just read
GPU_ROUND = 4.5  # new CUDA contexts 1.5, NCCL's set-up 2.5, and measuring 0.5
CPU_ROUND = 1.0
NODES_PER_EXTRA_ROUND = 256  # NCCL's set-up grows with the number of ranks


class LinkWork(NamedTuple):
    """What it takes to test one link, if all is well."""

    nodes: Sequence[str]
    rounds: int


class PairPlan(NamedTuple):
    links: list[PairLink]  # to test in pairs, in this order
    whole: list[PairLink]  # to end with on all their nodes at once
    seconds: float


def plan_pairs(work: Mapping[PairLink, LinkWork], *, brief: bool, has_scripts: bool = False) -> PairPlan:
    """A preflight always has the all-reduce in pairs. It adds the whole allocation, and then ports, while they fit."""
    reduces = [link for link in work if link.subject == Subject.NODE]
    links, whole = list(reduces), list[PairLink]()
    seconds = PROBE_START * bool(reduces) + sum(link.round_seconds * work[link].rounds for link in reduces)
    extras = [(whole, link, 2 + len(work[link].nodes) / NODES_PER_EXTRA_ROUND) for link in reduces]
    extras = [each for each in extras if len(work[each[1]].nodes) > 2]
    extras += [(links, link, work[link].rounds) for link in work if link not in reduces]
    room = PREFLIGHT - OWN_TESTS - LEAST_FOR_SCRIPTS * has_scripts
    for chosen, link, rounds in extras:
        if not brief or seconds + link.round_seconds * rounds < room:
            chosen.append(link)
            seconds += link.round_seconds * rounds
    return PairPlan(links, whole, seconds)


def plan_scripts(spent: float) -> float:
    """The seconds for a site's scripts in a preflight that has taken `spent`. It allows for ending one."""
    return max(PREFLIGHT - TERM_GRACE - spent, LEAST_FOR_SCRIPTS)

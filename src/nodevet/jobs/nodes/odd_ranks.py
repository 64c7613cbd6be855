"""Finds the ranks of a stalled job that differ from the others, and so probably hold them up."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from nodevet.config.hosts import fold
from nodevet.jobs.nodes.messages import Activity, Rank
from nodevet.policy.comparison import FEWEST

MAX_NAMED = 3


class OddRanks(NamedTuple):
    sentence: str
    suspects: list[str]  # their nodes, if those are at most half of all


def find_odd_ranks(nodes: Mapping[str, Activity]) -> OddRanks:
    ranks = [(node, rank) for node, activity in sorted(nodes.items()) for rank in activity.ranks]
    steady = Counter(rank.doing for _, rank in ranks if rank.doing)
    usual, count = steady.most_common(1)[0] if steady else ("", 0)
    ended, tasks = count_ended_tasks(nodes)
    if (stuck := [each for each in ranks if each[1].stuck]) and (len(stuck) < len(ranks) or ended):
        odd, others = stuck, ""
    elif ended * 2 > tasks and ranks:  # the others have timed out
        odd, others = ranks, f", while {ended} of {tasks} tasks have ended"
    elif steady.total() >= FEWEST and steady.total() > count > steady.total() / 2:
        odd, others = (
            [each for each in ranks if each[1].doing not in ("", usual)],
            f", while each of {count} others {usual}",
        )
    else:
        return OddRanks("no rank stands out" + (f": each {usual}" if count == len(ranks) > 1 else ""), [])
    hosts = sorted({node for node, _ in odd})
    named = "; ".join(_name(node, rank) for node, rank in odd[:MAX_NAMED])
    more = f"; and {len(odd) - MAX_NAMED} more, on {fold(hosts)}" if len(odd) > MAX_NAMED else ""
    return OddRanks(named + more + others, hosts if len(hosts) * 2 <= len(nodes) else [])


def count_ended_tasks(nodes: Mapping[str, Activity]) -> tuple[int, int]:
    """How many tasks of the steps that still run have ended, and how many they had."""
    alive = {task for activity in nodes.values() for task in activity.tasks}
    tasks = sum({task.step: task.of for task in alive}.values())
    return tasks - len(alive), tasks


def _name(node: str, rank: Rank) -> str:
    who = "a process" if rank.number is None else f"rank {rank.number}"
    return f"{who} on {node} ({rank.name}, pid {rank.pid}) stands out: it {rank.doing or 'still runs'}"

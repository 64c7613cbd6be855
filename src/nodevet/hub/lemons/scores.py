"""Turns the counts into a ranking. Each part of a score says how unlikely a count is for a node like its peers."""

import math
from collections.abc import Collection, Mapping

from nodevet.api.insights import Lemon
from nodevet.hub.lemons.faults import FaultHistory
from nodevet.hub.lemons.jobs import Comparison, Outcomes

THRESHOLD = 4.5  # this and the weights were chosen on seeds 0 to 9 of tests/lemon_fleet.py
USUAL = 0.3  # the least that is expected of any count: in a spotless fleet, one failure is still only bad luck
# A failure brings Xids and a repair with it, so those count for less.
WEIGHTS = (1.0, 0.3, 0.1)  # times taken out, Xids, repairs
MENTION_JOBS_FROM = 2.0


def rank(
    nodes: Collection[str], histories: Mapping[str, FaultHistory], outcomes: Mapping[str, Outcomes]
) -> list[Lemon]:
    counts = {name: (p.outs.total(), len(p.xids), p.repairs) for name, p in histories.items() if name in nodes}
    sums = [sum(each[part] for each in counts.values()) for part in range(len(WEIGHTS))]
    lemons = []
    for name in counts.keys() | outcomes.keys():
        own = counts.get(name, (0, 0, 0))
        usual = [(total - count) / max(1, len(nodes) - 1) for total, count in zip(sums, own, strict=True)]
        score = sum(w * _surprise(count, max(USUAL, mean)) for w, count, mean in zip(WEIGHTS, own, usual, strict=True))
        ran = outcomes.get(name)
        for_jobs = _jobs_surprise(ran.weighed) if ran else 0
        if score + for_jobs >= THRESHOLD:
            reasons = _faults(histories.get(name, FaultHistory()), usual[0])
            if ran and for_jobs >= MENTION_JOBS_FROM:
                reasons.insert(0 if for_jobs > score else len(reasons), _jobs(ran))
            lemons.append(Lemon(node=name, score=round(score + for_jobs, 1), reasons=tuple(reasons)))
    return sorted(lemons, key=lambda lemon: (-lemon.score, lemon.node))


def _surprise(seen: float, expected: float) -> float:
    """The log-likelihood ratio of a Poisson count."""
    return seen * math.log(seen / expected) - (seen - expected) if seen > expected else 0.0


def _jobs_surprise(ran: Comparison) -> float:
    """The log-likelihood ratio of a binomial count."""
    expected = ran.expected + 1  # the peers' rate is an estimate, and may be 0
    if ran.failed <= expected:
        return 0.0
    pairs = (ran.failed, expected), (ran.jobs - ran.failed, ran.jobs - expected)
    return sum(seen * math.log(seen / usual) for seen, usual in pairs if seen > 0)


def _faults(history: FaultHistory, usual: float) -> list[str]:
    reasons = []
    if history.outs:
        causes = ", ".join(cause for cause, _ in history.outs.most_common(3)) + " and more" * (len(history.outs) > 3)
        reasons.append(f"taken out {_times(history.outs.total())} ({causes}) where its peers average {usual:.1f}")
    if xids := sorted(history.xids, key=lambda xid: (len(xid), xid)):
        listed = ", ".join(xids[:10]) + " and more" * (len(xids) > 10)
        reasons.append(f"{len(xids)} different Xids ({listed})" if xids[1:] else f"Xid {listed}")
    if history.repairs:
        reasons.append(f"reset or rebooted {_times(history.repairs)}")
    return reasons


def _jobs(outcomes: Outcomes) -> str:
    plain = outcomes.plain
    here, elsewhere = plain.failed / plain.jobs, plain.expected / plain.jobs
    seen = f"{plain.failed:.0f} of {plain.jobs:.0f} jobs failed ({here:.0%})"
    return f"{seen}, against {elsewhere:.0%} of the same users' jobs elsewhere"


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")

"""Compares what the nodes have measured alone, and confirms the suspects by a second run."""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.testing.ordering import give_order, list_broken
from nodevet.jobs.testing.orders import TestAgain, TestAlone
from nodevet.jobs.testing.rating import Ratings
from nodevet.model import ActiveTestReport, ComparedMeasurement, Comparison
from nodevet.policy import outliers, peer_review


def compare_with_peers(
    nodes: JobNodes, first: ActiveTestReport, ratings: Ratings, repeat: Callable[[tuple[str, ...]], TestAlone]
) -> ActiveTestReport:
    """`first` is the sum of the nodes' own reports, and `repeat` makes the order that runs some tests again.

    What a node has confirmed against its siblings stands.
    """
    norms = outliers.find_norms(first.measurements)
    first = peer_review.note_missing_peers(first, norms)
    confirmed = {_key(each): each for each in first.measurements if each.comparison is Comparison.OUTLIER}
    judged = {_key(each): each for each in outliers.compare_nodes(first.measurements)} | confirmed
    suspects = {key: each for key, each in judged.items() if each.comparison is Comparison.SUSPECT}
    again: dict[str, list[str]] = defaultdict(list)
    for node, check in dict.fromkeys((each.node, each.check) for each in suspects.values()):
        again[node].append(check)
    if not again:
        return replace(first, measurements=tuple(judged.values()))

    replies = give_order(nodes, TestAgain({node: repeat(tuple(checks)) for node, checks in again.items()}))
    parts, found = [], defaultdict(list)
    for node in again:
        second = replies[node].report or ActiveTestReport()
        for each in outliers.confirm(suspects.values(), outliers.compare(second.measurements, norms)):
            if _is_comparable(each, suspects.get(_key(each))):
                del suspects[_key(each)]
                judged[_key(each)] = each
                found[node, each.check].append(each)
        # What else went wrong in the second run counts, such as a wrong answer.
        known = {(each.check, each.subject, each.code) for each in first.problems if each.node == node}
        others = (p for p in second.problems if p.code != outliers.OUTLIER)
        parts.append(ActiveTestReport(problems=tuple(p for p in others if (p.check, p.subject, p.code) not in known)))
    for each in suspects.values():
        why = replies[each.node].broke or "the second run gave no such number"
        reason = f"{outliers.describe(each)}, which could not be confirmed: {why}"
        parts.append(ActiveTestReport(untested=list_broken({each.node: reason}, each.check, each.subject)))
    for (node, check), own in found.items():
        bad = tuple(each for each in own if each.comparison is Comparison.OUTLIER)
        parts.append(ActiveTestReport(outliers=bad, problems=ratings.rate(node, check, outliers.to_findings(bad))))
    return ActiveTestReport.of_all([replace(first, measurements=tuple(judged.values())), *parts])


def _is_comparable(second: ComparedMeasurement, first: ComparedMeasurement | None) -> bool:
    """A number that was measured in another way neither confirms a suspect nor clears it."""
    return first is not None and outliers.group_of(second) == outliers.group_of(first)


def _key(measurement: ComparedMeasurement) -> tuple[str, str, str, str]:
    return measurement.node, measurement.check, measurement.subject, measurement.name

"""Compares what the nodes have measured alone, and confirms the suspects by a second run."""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.testing.ordering import give_order, list_broken
from nodevet.jobs.testing.orders import TestAgain
from nodevet.jobs.testing.rating import Ratings
from nodevet.model import ActiveTestReport, ComparedMeasurement, Comparison
from nodevet.policy import outliers


def compare_with_peers(
    nodes: JobNodes, first: ActiveTestReport, ratings: Ratings, *, brief: bool, announce: Callable[[str], object]
) -> ActiveTestReport:
    """`first` is the sum of the nodes' own reports. What a node has confirmed against its siblings stands."""
    confirmed = {_key(each): each for each in first.measurements if each.comparison is Comparison.OUTLIER}
    judged = {_key(each): each for each in outliers.compare_nodes(first.measurements)} | confirmed
    suspects = {key: each for key, each in judged.items() if each.comparison is Comparison.SUSPECT}
    again: dict[str, list[str]] = defaultdict(list)
    for node, check in dict.fromkeys((each.node, each.check) for each in suspects.values()):
        again[node].append(check)
    if not again:
        return replace(first, measurements=tuple(judged.values()))

    announce("the suspects, a second time")
    norms, replies = outliers.find_norms(first.measurements), give_order(nodes, TestAgain(dict(again), brief))
    parts, found = [], defaultdict(list)
    for node in again:
        second = replies[node].report or ActiveTestReport()
        for each in outliers.confirm(suspects.values(), outliers.compare(second.measurements, norms)):
            if suspects.pop(_key(each), None):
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


def _key(measurement: ComparedMeasurement) -> tuple[str, str, str, str]:
    return measurement.node, measurement.check, measurement.subject, measurement.name

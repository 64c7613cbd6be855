"""Judges a node's report again once all its peers have been tested, and joins it with that of a second run.

The nodes that were tested first had too few peers to compare with. Only an agent confirms an outlier.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from nodevet.config.hosts import fold
from nodevet.model import (
    DEEP,
    ActiveTestReport,
    Basis,
    ComparedMeasurement,
    Comparison,
    Norm,
    Outcome,
    Subject,
    Untested,
)
from nodevet.policy import outliers

Norms = Mapping[str, Norm] | None  # None if they could not be had


def not_tested(node: str, reason: str) -> ActiveTestReport:
    """The report of a node that gave none."""
    gap = Untested(node=node, check=DEEP, subject=Subject.NODE, outcome=Outcome.UNKNOWN, reason=reason)
    return ActiveTestReport(nodes=(node,), untested=(gap,))


def review(report: ActiveTestReport, norms: Norms) -> ActiveTestReport:
    """One node's report, with what its agent found no fault with also held to the peers' norms."""
    if norms is None:
        lost = not_tested(report.nodes[0], "it was not compared with its peers, as the hub was lost").untested
        return replace(report, untested=(*report.untested, *lost)) if report.measurements else report
    return replace(report, measurements=tuple(_reviewed(each, norms) for each in report.measurements))


def find_failed(report: ActiveTestReport) -> set[str]:
    """The tests that failed outright. None may run again: a pass would clear a wrong answer that is rare."""
    return {each.check for each in report.problems if each.outcome is Outcome.FAIL and each.code != outliers.OUTLIER}


def find_disputed(report: ActiveTestReport, norms: Norms) -> tuple[str, ...]:
    """The tests to run again: those with a suspect, or with an outlier among peers that have since been tested too."""

    def is_disputed(m: ComparedMeasurement) -> bool:
        if m.comparison is Comparison.OUTLIER and m.against is Basis.PEERS and norms:
            return _against_peers(m, norms).comparison is Comparison.OK
        return m.comparison is Comparison.SUSPECT

    return tuple(sorted({each.check for each in report.measurements if is_disputed(each)} - find_failed(report)))


def merge(first: ActiveTestReport, second: ActiveTestReport, norms: Norms) -> ActiveTestReport:
    """A node's report after a second run. The agent has the last word on whatever it compared in that."""
    latest = {(each.check, each.subject, each.name): each for each in second.measurements}
    earlier = {(each.check, each.subject, each.name): each for each in first.measurements}
    kept = [each for each in first.outliers if (each.check, each.subject, each.name) not in latest]
    remeasured = {key[:2] for key in latest} - {(each.check, each.subject) for each in kept}
    for key, each in latest.items():
        if each.comparison is Comparison.NOT_COMPARED:  # the agent could not reach the hub
            latest[key] = _reviewed(each, norms or {})
    stale = [
        each for each in first.problems if each.code == outliers.OUTLIER and (each.check, each.subject) in remeasured
    ]
    first = replace(first, outliers=tuple(kept), problems=tuple(each for each in first.problems if each not in stale))
    both = ActiveTestReport.of_all([first, second])
    spoiled = {(each.check, each.subject) for each in both.problems}
    passed = tuple(each for each in both.passed if (each.check, each.subject) not in spoiled)
    return replace(both, measurements=tuple((earlier | latest).values()), passed=passed)


def list_unconfirmed(report: ActiveTestReport) -> ActiveTestReport:
    """Lists each suspect that is left as untested, so that it is neither a fault nor a pass."""
    if not (suspects := [each for each in report.measurements if each.comparison is Comparison.SUSPECT]):
        return report
    gaps = (
        Untested(
            node=each.node,
            check=each.check,
            subject=each.subject,
            outcome=Outcome.UNKNOWN,
            reason=f"{outliers.describe(each)}, but no second run has confirmed that",
        )
        for each in suspects
    )
    spoiled = {(each.check, each.subject) for each in suspects}
    passed = tuple(each for each in report.passed if (each.check, each.subject) not in spoiled)
    return replace(report, passed=passed, untested=(*report.untested, *gaps))


def note_missing_peers(report: ActiveTestReport, norms: Norms) -> ActiveTestReport:
    """Names the nodes whose measurements have no norm. Their devices may agree with each other, and all be slow."""
    if norms is None:  # `review` has said so
        return report
    alone = [each for each in report.measurements if each.better and outliers.group_of(each) not in norms]
    if not alone:
        return report
    nodes, checks = fold({each.node for each in alone}), ", ".join(sorted({each.check for each in alone}))
    note = f"not compared with peers: {checks} on {nodes}, as fewer than three nodes are alike, or no majority agrees"
    return replace(report, notes=(*report.notes, note))


def _reviewed(measurement: ComparedMeasurement, norms: Mapping[str, Norm]) -> ComparedMeasurement:
    m = measurement
    if outliers.is_bad(m) or not m.better or not (norm := norms.get(outliers.group_of(m))):
        return m
    was_alone = m.against in (None, Basis.PAST)
    tolerance = outliers.TOLERANCE if m.tolerance is None else m.tolerance
    if not was_alone and abs(m.value - norm.median) <= tolerance * abs(norm.median):
        return m  # as nearly all of a large fleet's are, and the rest takes longer
    judged = _against_peers(m, norms)
    return judged if outliers.is_bad(judged) or (was_alone and judged.comparison is Comparison.OK) else m


def _against_peers(measurement: ComparedMeasurement, norms: Mapping[str, Norm]) -> ComparedMeasurement:
    return outliers.compare([measurement], norms)[0]

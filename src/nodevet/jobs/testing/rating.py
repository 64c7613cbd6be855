"""Rates what a comparison of nodes has found, by each node's own configuration."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from nodevet.model import ActiveTestReport, Comparison, Finding, Mode, Outcome, Problem
from nodevet.policy.effect import is_critical, is_ignored
from nodevet.policy.outliers import OUTLIER
from nodevet.policy.plan import KnownCheck

NO_NODE = ""  # in a problem of a path or a switch


class Ratings:
    """The severity, codes and mode of each node's tests."""

    def __init__(self, by_node: Mapping[str, Mapping[str, KnownCheck]]) -> None:
        self._by_node = {NO_NODE: {name: each for own in by_node.values() for name, each in own.items()}, **by_node}

    def _of(self, node: str, check: str) -> KnownCheck:
        return self._by_node.get(node, {}).get(check, KnownCheck())

    def rate(self, node: str, check: str, findings: Iterable[Finding]) -> tuple[Problem, ...]:
        known = self._of(node, check)
        return tuple(
            Problem(
                node=node,
                check=check,
                subject=each.subject,
                outcome=Outcome.FAIL if is_critical(each, known) else Outcome.WARN,
                code=each.code,
                message=each.message,
                shared=node == NO_NODE or bool(known.shared),
            )
            for each in findings
            if not is_ignored(each, known)
        )

    def stops_jobs(self, problem: Problem) -> bool:
        return problem.outcome is Outcome.FAIL and self._of(problem.node, problem.check).mode is not Mode.OBSERVE


def reconcile(report: ActiveTestReport) -> ActiveTestReport:
    """Takes back the pass of a subject that has since proved bad or suspect, and an outlier that the site ignores."""
    bad = {(each.node, each.check, each.subject) for each in report.problems}
    bad |= {(m.node, m.check, m.subject) for m in report.measurements if m.comparison is Comparison.SUSPECT}
    slow = {(each.node, each.check, each.subject) for each in report.problems if each.code == OUTLIER}
    return replace(
        report,
        passed=tuple(each for each in report.passed if (each.node, each.check, each.subject) not in bad),
        outliers=tuple(each for each in report.outliers if (each.node, each.check, each.subject) in slow),
    )

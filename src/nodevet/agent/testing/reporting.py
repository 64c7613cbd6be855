"""Collects the findings and measurements of the tests into one report."""

from collections.abc import Iterable, Mapping, Sequence

from nodevet.checks import Check
from nodevet.checks.active.base import NOT_LOADED, ActiveTest
from nodevet.model import (
    ActiveTestReport,
    ComparedMeasurement,
    Comparison,
    Fault,
    Finding,
    Outcome,
    Problem,
    Subject,
    Tested,
    Untested,
)
from nodevet.policy import CheckPolicy
from nodevet.policy.codes import as_configured
from nodevet.policy.effect import is_critical, is_problem
from nodevet.policy.outliers import OUTLIER


class ReportBuilder:
    """Over many rounds, it keeps whatever went wrong in any, and otherwise the latest."""

    def __init__(self, node: str, names: Sequence[str]) -> None:
        self.notes: list[str] = []
        self._node = node
        self._not_run = dict.fromkeys(names, "it was removed from the configuration")
        self._findings: dict[tuple[str, str, str], Finding] = {}  # the bad ones, by check, subject and code
        self._problems: dict[tuple[str, str, str], Problem] = {}
        self._passed: dict[tuple[str, str], Tested] = {}
        self._untested: dict[tuple[str, str], Untested] = {}
        self._measurements: dict[tuple[str, str, str], ComparedMeasurement] = {}

    @property
    def has_judged(self) -> bool:
        return bool(self._passed or self._problems)

    def problems_of(self, check: str) -> list[Finding]:
        return [finding for (name, *_), finding in self._findings.items() if name == check]

    def add(
        self, check: str, options: CheckPolicy, findings: Iterable[Finding], measurements: Iterable[ComparedMeasurement]
    ) -> None:
        self._not_run.pop(check, None)
        node = self._node
        for given in findings:
            finding, subject = as_configured(options.codes, given), given.subject
            if is_problem(finding):
                key, outcome = (
                    (check, subject, finding.code),
                    Outcome.FAIL if is_critical(finding, options) else Outcome.WARN,
                )
                shared = finding.shared if options.shared is None else options.shared
                self._findings[key] = given
                self._problems[key] = Problem(
                    node=node,
                    check=check,
                    subject=subject,
                    outcome=outcome,
                    code=finding.code,
                    message=finding.message,
                    shared=shared,
                )
            elif finding.code == NOT_LOADED:
                self._add_untested(check, subject, finding.message, skipped=True)
            elif finding.outcome is Outcome.PASS:
                self._passed[check, subject] = Tested(node=node, check=check, subject=subject)
            else:  # a job's error too, as the job was the test
                self._add_untested(
                    check, subject, finding.message or "it gave no reason", skipped=finding.outcome is Outcome.SKIP
                )
        for each in measurements:
            earlier = self._measurements.get(key := (check, each.subject, each.name))
            if not earlier or earlier.comparison is not Comparison.OUTLIER:
                self._measurements[key] = each

    def add_faults(self, faults: Iterable[Fault]) -> None:
        """Adds the critical faults that other checks opened under the load, such as an Xid."""
        for f in faults:
            problem = Problem(
                node=self._node,
                check=f.check,
                subject=f.subject,
                outcome=Outcome.FAIL,
                code=f.code,
                message=f.message,
                shared=f.shared,
            )
            self._problems.setdefault((f.check, f.subject, f.code), problem)

    def note_other_faults(self, faults: Iterable[Fault]) -> None:
        """Notes the open faults that the tests did not find, so that a pass is not taken for a return to service."""
        found = {(subject, code) for _, subject, code in self._problems}
        if others := [f for f in faults if (f.subject, f.code) not in found]:
            more = f" (and {len(others) - 1} more)" if others[1:] else ""
            self.notes.append(f"{self._node} still has a fault that keeps work out: {others[0].message}{more}")

    def cut_short(self, reason: str) -> None:
        for check in self._not_run or {check for check, _ in self._passed}:
            self._not_run[check] = reason

    def build(self) -> ActiveTestReport:
        for check, reason in self._not_run.items():
            self._add_untested(check, Subject.NODE, reason, skipped=False)
        spoiled = {(check, subject) for check, subject, _ in self._problems}
        spoiled |= {key for key, each in self._untested.items() if each.outcome is Outcome.UNKNOWN}
        measurements = tuple(self._measurements.values())
        # A site may ignore the code `outlier`.
        opened = (each for each in measurements if (each.check, each.subject, OUTLIER) in self._problems)
        return ActiveTestReport(
            nodes=(self._node,),
            outliers=tuple(each for each in opened if each.comparison is Comparison.OUTLIER),
            problems=tuple(self._problems.values()),
            measurements=measurements,
            passed=tuple(each for key, each in self._passed.items() if key not in spoiled),
            untested=tuple(self._untested.values()),
            notes=tuple(self.notes),
        )

    def _add_untested(self, check: str, subject: str, reason: str, *, skipped: bool) -> None:
        if not (skipped and (check, subject) in self._untested):
            outcome = Outcome.SKIP if skipped else Outcome.UNKNOWN
            untested = Untested(node=self._node, check=check, subject=subject, outcome=outcome, reason=reason)
            self._untested[check, subject] = untested


def find_hidden_doubt(report: ActiveTestReport, checks: Mapping[str, Check]) -> str | None:
    """Why the node was not tested, where the checks' outcomes in the verdict don't show that."""
    doubt = report.find_doubt()
    by_site = any(each.check in checks and not isinstance(checks[each.check], ActiveTest) for each in report.passed)
    if not doubt or (doubt.outcome is Outcome.SKIP and by_site):  # a site's script may test GPUs without naming them
        return None
    return f"{doubt.node} was not tested: {doubt.check}: {doubt.reason}"

"""What a run of the tests tells, on one node or on many."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from nodevet.model.measurements import ComparedMeasurement
from nodevet.model.subjects import Subject
from nodevet.model.words import (
    Outcome,
)


class Tested(Struct, frozen=True, kw_only=True):
    """A subject that passed a test."""

    node: str
    check: str
    subject: str


class Untested(Tested, frozen=True, kw_only=True):
    """A subject that a test could not judge."""

    outcome: Outcome  # `skip`: the hardware or the tool is not there. `unknown`: the test was tried, and broke
    reason: str


class Problem(Tested, frozen=True, kw_only=True):
    """Something bad that a test found, or that another check saw under the test's load."""

    outcome: Outcome  # `warn` or `fail`
    code: str
    message: str
    shared: bool = False


class ActiveTestReport(Struct, frozen=True, kw_only=True):
    """What the tests found. The reports of many nodes add up to one."""

    schema: int = 1
    nodes: tuple[str, ...] = ()
    outliers: tuple[ComparedMeasurement, ...] = ()
    problems: tuple[Problem, ...] = ()  # each outlier is among them
    measurements: tuple[ComparedMeasurement, ...] = ()
    passed: tuple[Tested, ...] = ()
    untested: tuple[Untested, ...] = ()
    notes: tuple[str, ...] = ()  # whatever else the reader should know

    @staticmethod
    def of_all(reports: "Sequence[ActiveTestReport]") -> "ActiveTestReport":
        def joined(field: str) -> tuple[Any, ...]:
            return tuple(dict.fromkeys(item for report in reports for item in getattr(report, field)))

        fields: dict[str, Any] = {name: joined(name) for name in ActiveTestReport.__struct_fields__ if name != "schema"}
        return ActiveTestReport(**fields)

    @property
    def found_fault(self) -> bool:
        return bool(self.outliers) or any(problem.outcome is Outcome.FAIL for problem in self.problems)

    def find_doubt(self) -> Untested | None:
        """What keeps this from being a pass: a test that broke, or a node or a device that no test has judged."""
        skipped = {(each.node, each.check, each.subject) for each in self.untested}  # a warning about it is no test
        results = (*self.passed, *self.problems)
        judged = {(each.node, each.subject) for each in results if (each.node, each.check, each.subject) not in skipped}
        nodes = {node for node, _ in judged}
        for each in sorted(self.untested, key=lambda each: each.outcome is not Outcome.UNKNOWN):
            left_out = Subject.device_kind(each.subject) and (each.node, each.subject) not in judged
            if each.outcome is Outcome.UNKNOWN or left_out or each.node not in nodes:
                return each
        return None


class ActiveTestProgress(Struct, frozen=True, kw_only=True):
    """How far a run of the tests has come."""

    doing: str  # a test's name, or a sentence about what is waited for
    done: float = 0.0  # seconds of the plan that lie before this step
    step: float = 0.0  # seconds that are planned for this step; 0 while waiting
    planned: float = 0.0  # seconds in all

"""Turns the report of one run of `dcgmi diag` into findings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nodevet.checks.active.base import passed_unloaded
from nodevet.checks.base import failed, passed, unknown
from nodevet.checks.dcgmi.errors import (
    NO_MEMORY,
    NOT_RUN,
    OTHER_FAILURE,
    OTHER_WARNING,
    SET_UP,
    ErrorMeaning,
    interpret_error,
)
from nodevet.checks.dcgmi.report import DiagError, DiagReport, DiagResult, DiagTest
from nodevet.checks.vendor.cuda_errors import find_hardware_remedy
from nodevet.checks.vendor.running import ProgramRun
from nodevet.model import Finding, Outcome, Subject
from nodevet.model.text import counted
from nodevet.policy.plan import strength

ERRORS_FOUND = 226  # the exit status, also for a warning and for a test that was skipped with a reason
_PASSED = ErrorMeaning(Outcome.PASS)


class _Observation(NamedTuple):
    test: DiagTest
    result: DiagResult
    meaning: ErrorMeaning
    text: str = ""


class DiagJudge:
    """Judges one run. `subject_of` names the GPU that has an id, and `gpus` are the subjects that were to be tested."""

    def __init__(
        self, run: ProgramRun, report: DiagReport, subject_of: Callable[[int], str], gpus: Sequence[str]
    ) -> None:
        self._run = run
        self._report = report
        self._seen: dict[str, list[_Observation]] = defaultdict(list)
        for test in report.tests:
            for each in self._observe(test):
                self._seen[Subject.NODE if each.result.gpu is None else subject_of(each.result.gpu)].append(each)
        self._of_node = self._seen.pop(Subject.NODE, [])
        # The software tests of DCGM 3 pass all GPUs at once, so only a hardware test shows which it left out.
        is_listed = any(not each.test.is_software for own in self._seen.values() for each in own)
        if not is_listed and any(each.meaning == _PASSED for each in self._of_node):
            self._seen |= {subject: [] for subject in gpus if subject not in self._seen}

    def judge(self, *, must_load: bool) -> list[Finding]:
        """With `must_load`, software tests alone are no pass. Nor are they if other tests were tried and skipped."""
        must_load = must_load or not all(test.is_software for test in self._report.tests)
        of_node = _merge_problems(Subject.NODE, self._of_node)
        problems = [*of_node, *(f for subject, own in self._seen.items() for f in _merge_problems(subject, own))]
        if not self._is_finished(problems):
            return [*problems, self._judge_unfinished()]
        if not self._seen:
            return of_node if _has_problem(of_node) else [*of_node, self._judge_rest(Subject.NODE, must_load)]
        in_trouble = {each.subject for each in problems if each.outcome is not Outcome.WARN}
        rest = [self._judge_rest(subject, must_load) for subject in self._seen if subject not in in_trouble]
        if not _has_problem(of_node) and (count := sum(each.outcome is Outcome.PASS for each in rest)):
            what = "dcgmi diag passes" if must_load else "the software tests of dcgmi diag pass"
            rest.insert(0, passed(Subject.NODE, f"{what} on {counted(count, 'GPU')}"))
        warned = {each.subject for each in problems}
        return [
            *problems,
            *(each for each in rest if each.outcome is not Outcome.PASS or each.code or each.subject not in warned),
        ]

    def _observe(self, test: DiagTest) -> Iterator[_Observation]:
        explained = [
            _Observation(test, result, self._weigh(error, test, result), error.text)
            for result in test.results
            for error in result.errors
        ]
        yield from explained
        for result in test.results:
            own = {each.meaning.outcome for each in explained if each.result is result}
            if result.status == "pass" or own == {Outcome.WARN}:
                yield _Observation(test, result, _PASSED)
            elif own:
                continue
            elif result.status in ("skip", "not run"):
                yield _Observation(test, result, NOT_RUN, " ".join(result.info.split()))
            elif result.status not in ("fail", "warn"):
                yield _Observation(test, result, SET_UP, f"its status {result.status!r} is not known")
            elif not explained:
                yield _Observation(test, result, self._judge_unexplained(result), "it gave no reason")
            # DCGM often marks all GPUs as failed for the error of one, or of none.
            elif any(each.meaning.outcome in (Outcome.FAIL, Outcome.UNKNOWN) for each in explained):
                yield _Observation(test, result, SET_UP, "it has no result, because of an error elsewhere")
            else:
                yield _Observation(test, result, _PASSED if test.is_software else NOT_RUN)

    def _weigh(self, error: DiagError, test: DiagTest, result: DiagResult) -> ErrorMeaning:
        """The meaning of an error, given the status beside it."""
        meaning = interpret_error(error, test)
        if result.status == "skip" and meaning in (None, SET_UP):
            return NOT_RUN
        if meaning is None:
            return self._judge_unexplained(result)
        if result.status == "pass" and meaning == SET_UP and error.id != NO_MEMORY:  # 4.5 passes what it can't allocate
            return _PASSED
        return meaning

    def _judge_unexplained(self, result: DiagResult) -> ErrorMeaning:
        """DCGM prints a warning as "Fail" too, but then exits with 0."""
        return OTHER_FAILURE if result.status == "fail" and not self._run.is_clean else OTHER_WARNING

    def _is_finished(self, problems: Sequence[Finding]) -> bool:
        """Whether the report is complete, and explains the exit status."""
        report, run = self._report, self._run
        if report.runtime_error or not report.is_whole or run.done.is_cut or run.overdue:
            return False
        results = [result for test in report.tests for result in test.results]
        if run.done.status == ERRORS_FOUND:
            return bool(problems) or any(result.errors for result in results)
        return bool(results) and (run.is_clean or (_has_problem(problems) and not run.done.find_interruption()))

    def _judge_unfinished(self) -> Finding:
        error = " ".join(self._report.runtime_error.split())
        if remedy := find_hardware_remedy(error):
            return failed(Subject.NODE, "cuda-error", f"dcgmi diag: {error}", remedy)
        return self._run.judge_unfinished("" if self._run.overdue else error)  # or it only tells of our SIGTERM

    def _judge_rest(self, subject: str, must_load: bool) -> Finding:
        """The finding about a subject that has no failure, and no problem of the set-up."""
        of_all = (each for each in self._of_node if each.test.is_software or each.meaning != _PASSED)
        own = self._of_node if subject == Subject.NODE else [*self._seen[subject], *of_all]
        own = [each for each in own if not each.result.other]
        relevant = [each for each in own if not (must_load and each.test.is_software)]
        passes = dict.fromkeys(each.test.name for each in relevant if each.meaning == _PASSED)
        skips = {each.test.name: each.text for each in relevant if each.meaning == NOT_RUN}
        if blocker := next(
            (each for each in relevant if each.meaning.outcome in (Outcome.FAIL, Outcome.UNKNOWN)), None
        ):
            return unknown(subject, _describe(blocker))
        if not passes:
            reasons = "; ".join(f"{name} was skipped{f': {why}' if why else ''}" for name, why in skips.items())
            what = "no hardware test" if must_load else "no test"
            return unknown(subject, f"dcgmi diag ran {what}{f': {reasons}' if reasons else ''}")
        if not must_load:
            return passed_unloaded(subject, "the software tests of dcgmi diag pass; they load no GPU, as level 2 would")
        message = f"dcgmi diag passes: {', '.join(passes)}"
        left_out = ", ".join(name for name in skips if name not in passes)
        return passed(subject, f"{message}; it skipped {left_out}" if left_out else message)


def _has_problem(findings: Sequence[Finding]) -> bool:
    return any(each.outcome in (Outcome.FAIL, Outcome.UNKNOWN) for each in findings)


def _describe(seen: _Observation) -> str:
    where = f" on {seen.result.other}" if seen.result.other else ""
    return f"dcgmi's test {seen.test.name}{where}: {seen.text or 'it gave no reason'}"


def _merge_problems(subject: str, observations: Sequence[_Observation]) -> list[Finding]:
    """One finding for each code, led by the worst error that has it."""
    bad = [each for each in observations if each.meaning.outcome not in (Outcome.PASS, Outcome.SKIP)]
    bad.sort(key=lambda each: (list(Outcome).index(each.meaning.outcome), strength(each.meaning.remedy)), reverse=True)
    by_code: dict[str, list[_Observation]] = defaultdict(list)
    for each in bad:
        by_code[each.meaning.code].append(each)
    findings = []
    for code, same in by_code.items():
        first, *more = messages = list(dict.fromkeys(map(_describe, same)))
        outcome, _, remedy = same[0].meaning
        message = f"{first} (and {len(more)} more)" if more else first
        findings.append(Finding(subject, outcome, code, message, remedy, evidence="\n".join(messages)))
    return findings

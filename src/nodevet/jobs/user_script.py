"""A user's `--health-check`, as a check."""

from nodevet.checks import failed
from nodevet.checks.script import Ending, Script
from nodevet.host.commands import Completed
from nodevet.model import Finding, Outcome, Remedy, Subject


class UserScript(Script):
    """A script that fails on any end but status 0, as it holds back only its user's work."""

    def judge_ending(self, ending: Ending) -> list[Finding]:
        findings = self.judge_result(ending)
        stops_work = any(each.outcome is Outcome.FAIL and each.remedy is not Remedy.RESTART_JOB for each in findings)
        if isinstance(ending, Completed) and ending.status and not stops_work:  # it printed only a job's error
            findings.append(failed(Subject.NODE, "script-failed", findings[0].message))
        return findings

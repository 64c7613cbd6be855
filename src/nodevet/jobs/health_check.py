"""A user's `--health-check` scripts, as checks."""

import os
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from nodevet.checks import Check, failed
from nodevet.checks.script import CommandLine, Script
from nodevet.config import Duration
from nodevet.errors import BadInput
from nodevet.host.commands import Completed, DeadlineMissed
from nodevet.model import Finding, Outcome, Remedy, Subject

NOT_STARTED = "script-not-started"


class HealthCheck(Script):
    """A script that fails on any end but status 0. It may be so strict, as it holds back only its user's work."""

    def judge_unstartable(self, problem: str) -> Finding:
        return failed(Subject.NODE, NOT_STARTED, problem)

    def judge_ending(self, ending: Completed | DeadlineMissed) -> list[Finding]:
        findings = self.judge_result(ending)
        failing = {
            each.subject for each in findings if each.outcome is Outcome.FAIL and each.remedy != Remedy.RESTART_JOB
        }
        status = ending.status if isinstance(ending, Completed) else 0
        # A failure that it printed, such as of one GPU, explains an ordinary status, but not a crash.
        if status and Subject.NODE not in failing and not (failing and 0 < status < 126):
            findings.append(failed(Subject.NODE, "script-failed", findings[0].message))
        return findings


def health_checks(commands: Iterable[str], timeout: float) -> dict[str, Check]:
    """A check for each command, named after its program. Raises `BadInput` if one can't be run."""
    checks: dict[str, Check] = {}
    for command in map(_parse, commands):
        name = os.path.basename(command[0])
        check = HealthCheck(command=command, timeout=Duration(timeout), fail_after=1, folder=Path.cwd())
        checks[f"{name}#{len(checks) + 1}" if name in checks else name] = check
    return checks


def _parse(command: str) -> CommandLine:
    try:
        program, *arguments = [command] if os.path.exists(command) else shlex.split(command)
    except ValueError:
        raise BadInput(f"--health-check: {command!r} is not a program with its arguments") from None
    found = program if os.path.isfile(program) else shutil.which(program)
    if not found or not os.access(found, os.X_OK):
        raise BadInput(f"--health-check: {program} {'is not executable' if found else 'was not found'}")
    return CommandLine((os.path.abspath(found), *arguments))

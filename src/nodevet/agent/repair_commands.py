"""Runs a repair's commands, under the rules for a site's script."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from nodevet.checks.attempt import attempt
from nodevet.checks.script import CommandLine, Ending, Script
from nodevet.config import Duration
from nodevet.host import Host
from nodevet.host.commands import Completed
from nodevet.model import PCI_ADDRESS, Finding, Outcome


class CommandResult(NamedTuple):
    """How a command ended."""

    problem: str | None  # None after a success
    could_run: bool  # False if the program is missing, was refused or was killed, which says nothing of its subject
    output: Completed


class _RecordedScript(Script):
    """A script whose status and output are kept."""

    @cached_property
    def outputs(self) -> list[Completed]:
        return []

    def judge_ending(self, ending: Ending) -> list[Finding]:
        self.outputs.append(ending if isinstance(ending, Completed) else ending.output)
        return super().judge_ending(ending)


async def run_command(
    host: Host, words: Iterable[str], timeout: float, lock: str, env: Mapping[str, str] = {}
) -> CommandResult:
    """Runs a command. No second one starts under the same `lock` while the first is stuck."""
    script = _RecordedScript(command=CommandLine(words), env=dict(env), timeout=Duration(timeout))
    script.identity = f"of the repair: {lock}"
    findings = await attempt(script, host.new_round())
    output = script.outputs[-1] if script.outputs else Completed(-1, "", "")
    if not (bad := [finding for finding in findings if finding.outcome is not Outcome.PASS]):
        return CommandResult(None, True, output)
    could_run = any(finding.outcome is not Outcome.UNKNOWN for finding in bad)
    return CommandResult(bad[0].message or f"{script.command[0]} failed", could_run, output)


def address_of(subject: str) -> str:
    """A device's slot as the commands get it. A PCI address has its function."""
    slot = subject.partition(":")[2]
    return f"{slot}.0" if PCI_ADDRESS.fullmatch(slot) else slot

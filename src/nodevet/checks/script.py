import itertools
import json
import os
import re
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Self

import msgspec

from nodevet.checks import Check, Findings, failed, unknown
from nodevet.config import Duration
from nodevet.errors import BadInput
from nodevet.host import Host, Hung, Unreadable
from nodevet.host.commands import MAX_OUTPUT, Completed
from nodevet.model import Device, Finding, Outcome, Remedy, Subject, one_line


class Convention(StrEnum):
    PLAIN = "plain"
    NAGIOS = "nagios"
    NPD = "npd"


_OUTCOMES = {  # by exit status; the last serves for all higher ones
    Convention.PLAIN: (Outcome.PASS, Outcome.FAIL),
    Convention.NAGIOS: (Outcome.PASS, Outcome.WARN, Outcome.FAIL, Outcome.UNKNOWN),
    Convention.NPD: (Outcome.PASS, Outcome.FAIL, Outcome.UNKNOWN),
}
_CODES = {Outcome.WARN: "script-warning", Outcome.FAIL: "script-failed"}
_INTERPRETER = re.compile(r"(ba|da|k|z|t?c)?sh|(python|perl|ruby|lua)[\d.]*|node|[gm]?awk|php|tclsh")
_NOT_STARTED = re.compile(r"not found|No such file|Permission denied|bad interpreter")


class Command(tuple[str, ...]):
    @classmethod
    def parse(cls, value: object) -> Self:
        try:
            words = shlex.split(value) if isinstance(value, str) else msgspec.convert(value, list[str])
        except ValueError as error:
            raise BadInput(f'{error}; write it like ["/path/to/script", "argument"]') from None
        program = os.path.expanduser(words[0].strip()) if words else ""
        if not program or ("/" in program and not program.startswith("/")):
            raise BadInput("must begin with an absolute path, or the name of a program on the PATH")
        return cls((program, *words[1:]))


class Reported(msgspec.Struct):
    """A finding as a script prints it."""

    outcome: Outcome
    subject: str = Subject.NODE
    code: str = ""
    message: str = ""
    remedy: Remedy | None = None
    evidence: str = ""
    device: Device | None = None


class Script(Check, tag="script"):
    """A site's own program says that all is well. See [scripts](scripts.md).

    Codes: `script-failed`, `script-warning`, `script-timeout`, and the script's own.
    """

    command: Command
    """The program and its arguments. No shell reads them."""
    convention: Convention = Convention.PLAIN
    """What the exit status means: `plain`, `nagios` or `npd`."""
    env: dict[str, str] = {}
    """Variables to add to its environment."""
    folder: Path = Path("/")
    """The folder that it runs in."""
    timeout: Duration = Duration(15)

    async def run(self, host: Host) -> Findings:
        name = os.path.basename(self.command[0])
        try:
            if problem := await self.preflight(host):
                return unknown(Subject.NODE, problem)
            done = await host.run(self.command, self.env, f"script {self.identity}", self.folder)
        except Hung as hung:
            why = str(hung) or f"it did not end within {self.timeout}"
            return failed(Subject.NODE, "script-timeout", f"{name} hangs: {why}")
        except OSError as error:
            hint = "is it executable, with a valid #! line and Unix line endings?"
            return unknown(Subject.NODE, f"cannot run {self.command[0]}: {error.strerror}; {hint}")
        if done.status < 0:
            return unknown(Subject.NODE, f"{name} was ended by signal {-done.status}")
        if done.status in (126, 127) and _NOT_STARTED.search(done.stderr):  # how shells and env say so
            return unknown(Subject.NODE, f"{name} lacks a program: {done.stderr.strip().splitlines()[-1]}")
        return self._recall(self._judge(name, done))

    async def preflight(self, host: Host) -> str:
        search = self.env.get("PATH") or os.environ.get("PATH") or os.defpath
        if not (program := await host.which(self.command[0], search)):
            return f"cannot run {self.command[0]}: no such program"
        code = [program]
        for before, word in itertools.pairwise(self.command):
            interpreted = _INTERPRETER.fullmatch(os.path.basename(code[-1]))
            if interpreted and re.fullmatch(r"-[a-z]*c", before):  # of `sh -c TEXT`, only the first word is a program
                code += filter(None, [await host.which(re.split(r"[\s;&|]", word.strip())[0], search)])
                break
            if file := await host.which(word, search + ":/" if interpreted else search):
                # `python3 FILE`, or `taskset -c 0 FILE`; but `test -e FILE` runs nothing of it.
                if interpreted or (await host.probe(file, "stat", file))[0] & 0o111:
                    code.append(file)
            elif interpreted and word.startswith("/") and not re.search(r"\s|/$", word):
                return f"cannot run {word}: no such file"
        why = await host.probe(self.command[0], "distrust", code) if os.geteuid() == 0 else ""
        return why and f"root refuses to run {self.command[0]}: {why}"

    def _recall(self, findings: list[Finding]) -> list[Finding]:
        """A script that lists what passes has not cleared a subject by leaving it out."""
        seen, named = self.notes.seen, {finding.subject for finding in findings}
        passing = {finding.subject for finding in findings if finding.outcome is Outcome.PASS}
        silent = self.notes.missing(named) if passing and Subject.NODE not in passing else []
        for subject in list(seen) if Subject.NODE in passing else passing:
            seen.pop(subject, None)
        for finding in findings:
            if finding.outcome in _CODES and finding.remedy is not Remedy.RESTART_JOB and len(seen) < 256:
                seen[finding.subject] = ""
        seen.pop(Subject.NODE, None)
        return [*findings, *(unknown(subject, f"{subject} was bad, and is no longer reported") for subject in silent)]

    def _judge(self, name: str, done: Completed) -> list[Finding]:
        outcomes = _OUTCOMES[self.convention]
        outcome = outcomes[min(done.status, len(outcomes) - 1)]
        problem = ""
        try:
            findings = _parse(done.stdout)
        except Unreadable as error:
            findings, problem = [], f"{name} printed {error}"
        # The exit status speaks too, unless the findings already explain it.
        as_bad = list(Outcome)[list(Outcome).index(outcome) :]
        if any(finding.outcome in as_bad for finding in findings) or (findings and outcome is Outcome.PASS):
            return findings
        if problem and outcome is Outcome.PASS:
            return [unknown(Subject.NODE, problem)]
        text = done.stderr if findings else f"{done.stdout}\n{done.stderr}"
        message = self._first_useful_line(text) or f"{name} exited with status {done.status}"
        evidence = f"{done.stdout[-2000:]}\n{done.stderr[-2000:]}".strip()
        return [*findings, _finding(Reported(outcome, message=message, evidence=evidence))]

    def _first_useful_line(self, text: str) -> str:
        for line in text.splitlines():
            line = one_line(line.partition("|")[0] if self.convention is Convention.NAGIOS else line)
            if any(c.isalnum() for c in line) and not line.startswith(("+ ", "++ ")):  # rulers, and `set -x`
                return line
        return ""


def _parse(stdout: str) -> list[Finding]:
    """One object, an array, `{"findings": [...]}`, or an object a line. JSON with no `outcome` is just text."""
    text = stdout.strip()
    if '"outcome"' not in text:
        return []
    try:
        try:
            values = [json.loads(text)]
        except ValueError:
            lines = [line for line in text.splitlines() if line.lstrip().startswith(("{", "["))]
            values = [json.loads(line) for line in lines if '"outcome"' in line] or [json.loads(text)]
        if len(stdout.encode()) >= MAX_OUTPUT:
            raise ValueError("longer than 64 KiB")
        lists = [value.get("findings", [value]) if isinstance(value, dict) else value for value in values]
        items = [item for items in msgspec.convert(lists, list[list[dict[str, object]]]) for item in items]
        for item in items:
            item.update({key: str(item[key]).strip().lower() for key in ("outcome", "remedy") if item.get(key)})
        return [_finding(msgspec.convert(item, Reported)) for item in items]
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Unreadable(f"findings that cannot be read: {error}") from None


def _finding(said: Reported) -> Finding:
    remedy = said.remedy or (Remedy.INVESTIGATE if said.outcome is Outcome.FAIL else Remedy.NONE)
    code = said.code or _CODES.get(said.outcome, "")
    subject = Subject.parse(said.subject) or Subject.NODE
    return Finding(subject, said.outcome, code, said.message or code, remedy, said.evidence, device=said.device)

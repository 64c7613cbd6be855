"""The kind `nhc`: each line of a file is a check of its own."""

import hashlib
import os
import re
import shlex
import socket
from collections.abc import Container
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from nodevet.checks import Check, Findings, failed, passed, unknown, warned
from nodevet.checks.nhc import conf, match, site
from nodevet.checks.nhc.call import Variables
from nodevet.checks.nhc.invocation import fill_defaults
from nodevet.checks.nhc.session import Result, Session, first_variables
from nodevet.config import Duration, OptionError
from nodevet.config.trust import distrust
from nodevet.errors import BadInput
from nodevet.host import Host, Hung
from nodevet.model import Finding, Subject, one_line

NHC_TIMEOUT = Duration(30)


@dataclass(frozen=True)
class Task:
    """One line, and all that must be in the shell before it."""

    hostname: str
    command: str = ""
    first: tuple[str, ...] = ()  # the sysconfig file
    scripts: site.Scripts = site.Scripts()
    setup: tuple[str, ...] = ()  # earlier lines
    timeout: Duration | None = None
    warning: str = ""


class Nhc(Check, tag="nhc"):
    """An LBNL NHC configuration passes. Each of its lines becomes a check of its own. See [NHC](nhc.md).

    Codes: the built-in's name, such as `hw-ib`; `nhc-failed`, `nhc-timeout`, `nhc-warning`.
    """

    path: Path | None = None
    """The `nhc.conf`."""
    lines: list[str] = []
    """Lines in its syntax, in place of a file or after it."""
    scripts: Path | None = None
    """The folder of `*.nhc` functions. By default `INCDIR`, or `scripts` beside `path`."""
    sysconfig: Path | None = None
    """The file of variables. By default the one in `/etc/default` or `/etc/sysconfig` that is named like `path`."""
    actions: bool = False
    """Lets the built-in checks start, stop, kill and mount, as their flags say."""
    timeout: Duration = NHC_TIMEOUT

    def __post_init__(self) -> None:
        if not self.path and not self.lines:
            raise OptionError("path", "this key is required, unless there are lines")

    @cached_property
    def task(self) -> Task:
        """Set on each of its parts."""
        raise NotImplementedError

    def same_as(self, other: Check) -> bool:
        return isinstance(other, Nhc) and self == other and self.task == other.task

    def parts(self, name: str, node: str, observing: bool) -> dict[str, Check]:
        hostname = socket.gethostname() if socket.gethostname().partition(".")[0] == node else node
        try:
            tasks, idle = self._tasks(hostname)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
        found: dict[str, Check] = {}
        for task in [*tasks, *([Task(hostname, warning=idle)] if idle else [])]:
            part = replace(self, groups=(*self.groups, name.lower()), timeout=task.timeout or self.timeout)
            part.task, part.actions = task, self.actions and not (observing or self.observes)
            found[_name(name, task.command or "unused lines", found)] = part
        return found

    def _tasks(self, hostname: str) -> tuple[list[Task], str]:
        """Also what is wrong with the lines that do nothing."""
        text = "\n".join([self._read(self.path) if self.path else "", *self.lines]).removeprefix("\n")
        context = self.path.stem if self.path else ""
        sysconfig = self.sysconfig or (site.sysconfig(context) if context else None)
        code = self._read(sysconfig) if sysconfig else ""
        settings, short = site.plain_values(code), hostname.partition(".")[0]
        hostname = settings.get(
            "HOSTNAME", short if re.search(r"(?m)^(export )?HOSTNAME=.*(_S|-s)\b", code) else hostname
        )
        folder = self.scripts or Path(
            settings.get("INCDIR") or (self.path or Path("/etc/nhc/nhc.conf")).with_name("scripts")
        )
        scripts = site.Scripts.in_folder(folder)
        defaults, file = Variables(), self.path or Path("/etc/nhc/nhc.conf")
        defaults.set({"NAME": file.stem, "CONFDIR": str(file.parent), "CONFFILE": str(file), "INCDIR": str(folder)})
        fill_defaults(defaults)
        del defaults.values["TIMEOUT"]
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in defaults.values.items())
        first = f"export {exports}", *site.statements(code)
        for file in (*scripts.stock, *scripts.own):
            _require_trust(file)
        tasks, setup, idle = [], list[str](), []
        for line in conf.parse(text):
            command = line.command
            if not command:
                idle.append(str(line.number))
                continue
            if "NHC_MCHECK_DELIM" in "".join(first) and re.match(r"!?[^\w*?\[/{].*[^\w*?\]]$", line.target):
                command = f'if mcheck "$HOSTNAME" {shlex.quote(line.target)}; then {command}\nfi'
            elif not _is_for(hostname, line):
                continue
            if plain := conf.assignments(command):
                settings |= plain[0]
            else:
                limit = settings.get("TIMEOUT", "")
                longer = (
                    Duration(int(limit)) if limit.isdecimal() and int(limit) and self.timeout == NHC_TIMEOUT else None
                )
                tasks.append(Task(hostname, command, first, scripts, tuple(setup), longer))
            if plain or conf.sets_up(command):
                setup.append(command)
        where = f"line{'s' * (len(idle) > 1)} {', '.join(idle[:10])} of {self.path or 'lines'}"
        return tasks, f"NHC skips {where}, for want of `target ||`" if idle else ""

    def _read(self, path: Path) -> str:
        _require_trust(path)
        return conf.read(path)

    async def run(self, host: Host) -> Findings:
        task, said = self.task, list[str]()
        if task.warning:
            return warned(Subject.NODE, "nhc-warning", task.warning)
        variables = first_variables(task.hostname, inherited=_environment())
        variables.set({"TIMEOUT": str(int(self.timeout))})
        session = Session(host, variables, acts=self.actions, output=said.append)
        for command in task.first:
            session.prepare(command)
        session.load(task.scripts)
        for command in task.setup:
            session.prepare(command)
        subject = f"nhc {self.identity}"
        try:
            async with host.turns.take(subject, host.deadline + 0.5):
                result = await session.run(task.command)
                await session.finish()
        except (TimeoutError, Hung):
            return failed(
                Subject.NODE, "nhc-timeout", f'timed out after {self.timeout} while executing "{task.command}"'
            )
        finally:
            session.close(subject)
        return _findings(task.command, result, "".join(said)[-2000:], variables.is_on("NHC_CHECK_ALL"))


@cache
def _environment() -> dict[str, str]:
    """Decoding it anew was a quarter of what a line costs."""
    return dict(os.environ)


def _findings(command: str, result: Result, output: str, only_die_counts: bool) -> list[Finding]:
    """A line that is itself broken is `unknown`, where NHC would drain the node."""
    if real := [each for each in result.failures if each.code != "nhc-syntax"]:
        return [
            replace(failed(each.subject, each.code, _tidy(each.message)), shared=each.shared, evidence=output)
            for each in {(each.subject, each.code): each for each in reversed(real)}.values()
        ]
    last = one_line(output.strip().rpartition("\n")[2].rpartition("prelude.bash: ")[2])
    if result.failures:
        return [unknown(Subject.NODE, _tidy(result.failures[0].message))]
    if result.status in (126, 127) or (result.status == 2 and re.search("syntax error|unexpected EOF", output)):
        return [unknown(Subject.NODE, f"cannot run {command}: {re.sub(r'^(eval: )?line [0-9]+: ', '', last)}")]
    if result.status:
        message = f"Check {command} returned {result.status}"
        if only_die_counts:
            return [warned(Subject.NODE, "nhc-warning", f"{message}, which with NHC_CHECK_ALL is no failure")]
        return [replace(failed(Subject.NODE, "nhc-failed", message), evidence=output)]
    if result.doubts:
        return [unknown(Subject.NODE, _tidy(result.doubts[0]))]
    if result.warnings:
        return [warned(result.subject, "nhc-warning", _tidy(result.warnings[0]))]
    return [passed(result.subject)]


def _tidy(message: str) -> str:
    return message.replace(":  ", ": ")


def _is_for(hostname: str, line: conf.Line) -> bool:
    try:
        return match.matches(hostname, line.target)
    except BadInput:  # as in NHC, a target that makes no sense matches nothing
        return False


def _require_trust(path: Path) -> None:
    if os.geteuid() == 0 and (why := distrust(str(path))):
        raise BadInput(f"root refuses to run {path}: {why}")


def _name(table: str, command: str, taken: Container[str]) -> str:
    """From the command, and not from the line's number, so that a check keeps its faults when others are edited."""
    words = re.sub(r"[^A-Za-z0-9_]+", "-", command.removeprefix("check_")).strip("-")
    name, salt = f"{table}.{words}", command
    while len(name) > 64 or name in taken:
        salt = hashlib.sha256(os.fsencode(salt)).hexdigest()
        name = f"{name[:57]}-{salt[:6]}"
    return name

"""The kind `nhc`: each line of a file is a check of its own."""

import os
import re
import shlex
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from nodevet.checks import Check, Findings, skipped, unknown, warned
from nodevet.config import Duration, OptionError
from nodevet.config.trust import find_trust_problem
from nodevet.errors import BadInput
from nodevet.host import Host, Hung
from nodevet.model import Finding, Outcome, Subject
from nodevet.nhc import conf, findings, match, migration, site
from nodevet.nhc.call import Variables
from nodevet.nhc.invocation import fill_defaults
from nodevet.nhc.session import NhcSession, initial_variables
from nodevet.policy import CheckPolicy, Record
from nodevet.runtime.digest import sha256_hex

NHC_TIMEOUT = Duration(30)
_INLINE = "`lines`"


@dataclass(frozen=True)
class LineTask:
    """One line, and all that must be in the shell before it."""

    hostname: str
    command: str = ""
    first: tuple[str, ...] = ()  # the sysconfig file
    scripts: site.Scripts = site.Scripts()
    setup: tuple[str, ...] = ()  # earlier lines
    timeout: Duration | None = None
    where: str = ""  # such as "line 3 of nhc.conf"; public messages say this in place of the command
    repeat: int = 0  # how many earlier lines have the same command
    remark: Finding | None = None  # for a part that runs nothing, and is about the file; `command` is its name

    def digest(self, salt: str = "") -> str:
        """A digest that stands for the command, whose arguments may hold a secret."""
        return sha256_hex(os.fsencode(f"{self.repeat} {self.command}{salt}"))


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
    def task(self) -> LineTask:
        """The line that this check runs. It is set on each part of the table."""
        raise NotImplementedError

    @property
    def source(self) -> str:
        """A digest of its line, which is the same in any table and wherever the line stands."""
        return f"nhc {self.task.digest()[:24]}"

    @property
    def has_generous_timeout(self) -> bool:
        return self.timeout == NHC_TIMEOUT  # NHC's limit for a whole file, which few lines come near

    @classmethod
    def migrate_record(cls, record: Record, checks: Mapping[str, CheckPolicy]) -> Record:
        commands = {name: check.task.command for name, check in checks.items() if isinstance(check, Nhc)}
        return migration.rename_old_checks(record, checks, commands)

    @cached_property
    def _last_evidence(self) -> list[str]:
        """The full text of its latest run, unless that passed."""
        return []

    async def evidence(self, host: Host) -> bytes:
        # An `unknown` opens no fault, so this is where an operator finds its full text.
        return "".join(f"{text}\n" for text in self._last_evidence).encode(errors="replace")

    def same_as(self, other: Check) -> bool:
        return isinstance(other, Nhc) and self == other and self.task == other.task

    def parts(self, name: str, node: str, observing: bool) -> dict[str, Check]:
        hostname = socket.gethostname() if socket.gethostname().partition(".")[0] == node else node
        try:
            lines = self._lines()
            tasks = self._tasks(hostname, lines)
        except OSError as error:
            raise BadInput(f"cannot read {error.filename}: {error.strerror}") from None
        found: dict[str, Check] = {}
        for task in [*tasks, *self._remarks(hostname, lines, has_tasks=bool(tasks))]:
            part = replace(self, groups=(*self.groups, name.lower()), timeout=task.timeout or self.timeout)
            part.task = task
            part.actions = self.actions and not (observing or self.observes)
            found[_check_name(name, task)] = part
        return found

    def _lines(self) -> list[tuple[str, conf.ConfLine]]:
        """The lines, each with the name of its origin."""
        file = [(self.path.name, line) for line in conf.parse(self._read(self.path))] if self.path else []
        return [*file, *((_INLINE, line) for line in conf.parse("\n".join(self.lines)))]

    def _remarks(self, hostname: str, lines: list[tuple[str, conf.ConfLine]], *, has_tasks: bool) -> Iterator[LineTask]:
        """Tasks that only report what is wrong with the file as a whole."""
        if unused := [f"line {line.number} of {origin}" for origin, line in lines if not line.command]:
            message = f"NHC skips {', '.join(unused[:10])}, for want of `target ||`"
            yield LineTask(hostname, "unused-lines", remark=warned(Subject.NODE, "nhc-warning", message))
        file = self.path.name if self.path else _INLINE
        checks = [line for _, line in lines if conf.is_check(line.command)]
        if not any(line.command for origin, line in lines if origin == file) or (self.path and not checks):
            remark = unknown(Subject.NODE, f"{file} holds no check")
        elif has_tasks or not checks:
            return
        elif any(_target_nearly_matches(hostname, line) for line in checks):
            remark = unknown(Subject.NODE, f"no target in {file} fits {hostname}; look at the domain and the spelling")
        else:
            remark = skipped(f"the checks in {file} are all for other hosts")
        yield LineTask(hostname, "no-checks", remark=remark)

    def _tasks(self, hostname: str, lines: list[tuple[str, conf.ConfLine]]) -> list[LineTask]:
        context = self.path.stem if self.path else ""
        sysconfig = self.sysconfig or (site.sysconfig(context) if context else None)
        code = self._read(sysconfig) if sysconfig else ""
        settings, short = site.plain_values(code), hostname.partition(".")[0]
        shortens = re.search(r"(?m)^(export )?HOSTNAME=.*(_S|-s)\b", code)
        hostname = settings.get("HOSTNAME", short if shortens else hostname)
        file = self.path or Path("/etc/nhc/nhc.conf")
        folder = self.scripts or Path(settings.get("INCDIR") or file.with_name("scripts"))
        scripts, defaults = site.Scripts.in_folder(folder), Variables()
        defaults.set({"NAME": file.stem, "CONFDIR": str(file.parent), "CONFFILE": str(file), "INCDIR": str(folder)})
        fill_defaults(defaults)
        del defaults.values["TIMEOUT"]
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in defaults.values.items())
        first = f"export {exports}", *site.statements(code)
        for file in (*scripts.stock, *scripts.own):
            _require_trust(file)
        tasks, setup, seen = [], list[str](), Counter[str]()
        for origin, line in lines:
            command = line.command
            if not command:
                continue
            if "NHC_MCHECK_DELIM" in "".join(first) and re.match(r"!?[^\w*?\[/{].*[^\w*?\]]$", line.target):
                command = f'if mcheck "$HOSTNAME" {shlex.quote(line.target)}; then {command}\nfi'
            elif not _target_matches(hostname, line.target):
                continue
            if plain := conf.assignments(command):
                settings |= plain[0]
            else:
                limit = settings.get("TIMEOUT", "")
                longer = Duration(limit) if limit.isdecimal() and int(limit) and self.timeout == NHC_TIMEOUT else None
                where = f"line {line.number} of {origin}"
                tasks.append(LineTask(hostname, command, first, scripts, tuple(setup), longer, where, seen[command]))
                seen[command] += 1
            if plain or conf.sets_up(command):
                setup.append(command)
        return tasks

    def _read(self, path: Path) -> str:
        _require_trust(path)
        return conf.read(path)

    async def run(self, host: Host) -> Findings:
        task, printed = self.task, list[str]()
        if task.remark:
            return task.remark
        variables = initial_variables(task.hostname, inherited=_environment())
        variables.set({"TIMEOUT": str(int(self.timeout))})
        session = NhcSession(host, variables, acts=self.actions, output=printed.append)
        session.defer(*task.first)
        session.load(task.scripts)
        session.defer(*task.setup)
        subject = f"nhc {self.identity}"
        try:
            async with host.locks.take(subject, host.deadline + 0.5):
                result = await session.run(task.command)
                await session.finish()
        except (TimeoutError, Hung):
            result = None
        finally:
            session.close(subject)
        output = "".join(printed)[-2000:]
        if result:
            found = findings.of_result(result, task.where, output, only_die_counts=variables.is_on("NHC_CHECK_ALL"))
        else:
            found = [findings.of_timeout(self.timeout, task.where, output)]
        if found[0].outcome is Outcome.PASS:
            self._last_evidence.clear()
            return found
        line = f"{task.where}: {task.command[:500]}"
        self._last_evidence[:] = ["\n".join(filter(None, (each.evidence[:1500], line, output))) for each in found]
        return [replace(each, evidence=text) for each, text in zip(found, self._last_evidence, strict=True)]


@cache
def _environment() -> dict[str, str]:
    # Decoding it anew was a quarter of what a line costs.
    return dict(os.environ)


def _target_matches(hostname: str, target: str) -> bool:
    try:
        return match.matches(hostname, target)
    except BadInput:  # as in NHC, a target that makes no sense matches nothing
        return False


def _target_nearly_matches(hostname: str, line: conf.ConfLine) -> bool:
    """Whether its target would fit, but for a domain, the letter case, or braces that a range lacks."""
    short, target = hostname.partition(".")[0].lower(), line.target.lower()
    bare = target if match.is_regex(target) else re.sub(r"\.[a-z][\w.-]*", "", target)
    return not target.startswith("!") and any(_target_matches(short, each) for each in (bare, f"{{{bare}}}"))


def _require_trust(path: Path) -> None:
    if os.geteuid() == 0 and (why := find_trust_problem(str(path))):
        raise BadInput(f"root refuses to run {path}: {why}")


def _check_name(table: str, task: LineTask) -> str:
    """The check's name, which no other line affects. It is public, so a digest stands for the arguments."""
    function = re.match(r"check_(\w+)", task.command, re.ASCII)
    name = f"{table}.{task.command if task.remark else function[1] if function else 'line'}"
    if len(name) <= 64 and not task.repeat and (task.remark or (function and function[0] == task.command)):
        return name
    return f"{name[:55]}-{task.digest(salt=table if len(name) > 55 else '')[:8]}"

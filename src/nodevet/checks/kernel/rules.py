"""The built-in rules and Xids, with a site's changes."""

import os
import tomllib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
import re2

from nodevet.checks.kernel import patterns
from nodevet.checks.kernel.meaning import Rule, RuleLevel, Xid
from nodevet.checks.kernel.patterns import Patterns, Regex, Selector
from nodevet.config import Duration, OptionError, Table, decode, suggest
from nodevet.config.document import normalize_key, read_toml
from nodevet.config.trust import find_trust_problem
from nodevet.errors import BadInput
from nodevet.model import Culprit, Remedy, as_code

DATA = Path(__file__).with_name("data")
# The files of rules, in the order in which they are tried.
TOPICS = (
    *("processes", "nvidia", "nvlink", "amdgpu", "gaudi"),
    *("hyperv", "mellanox", "slingshot", "omnipath", "ethernet", "adapters"),
    *("pcie", "iommu", "memory", "processors"),
    *("controllers", "disks", "filesystems", "zfs", "fileservers", "kernel"),
)
XID_LINE = r"%{xid}(?P<number>\d{1,6})\b"
UNKNOWN_XID = "default"

Role = Literal["pattern", "recovery", "then", "until"]
_ROLES: tuple[Role, ...] = ("recovery", "until", "then", "pattern")
_Values = dict[str, dict[str, Any]]


class RuleHit(NamedTuple):
    """A match of one of a rule's patterns on a line."""

    name: str
    rule: Rule
    role: Role
    groups: dict[str, str]


class Rules:
    """The enabled rules, in the order in which they are tried, and the Xids."""

    def __init__(self, rules: dict[str, Rule], xids: dict[str, Xid]) -> None:
        self.rules = {name: rule for name, rule in rules.items() if rule.enabled}
        self.xids = xids
        self._patterns = [
            (name, role, pattern)
            for role in _ROLES
            for name, rule in self.rules.items()
            for pattern in getattr(rule, role)
        ]

    @cached_property
    def prefilter(self) -> Regex:
        """A search that finds every raw line that a rule or an Xid may match."""
        return patterns.prefilter([XID_LINE, *(pattern for _, _, pattern in self._patterns)])

    @classmethod
    def load(cls, files: Sequence[Path] = ()) -> Self:
        site, built_in = _read(files), _built_in_rules()
        changes = _by_name(site.table("rules"), built_in)
        rules = {name: _site_rule(name, table, built_in) for name, table in changes.items()}
        for name, values in built_in.items():
            # Put last, so that a site's new rules come first and a changed rule keeps its place.
            rules[name] = rules.pop(name) if name in changes else msgspec.convert(values, Rule, dec_hook=_trusted)
        codes = {rule.code for rule in rules.values()}
        for name, table in changes.items():
            for key in ("excuses", "counts_toward"):
                for code in set(getattr(rules[name], key)) - codes:
                    raise table.error(key, f"no rule has the code {code!r}; {suggest(code, codes)}")
        ordered = dict(sorted(rules.items(), key=lambda item: not item[1].first))
        loaded = cls(ordered, _xids(site.table("xids")))
        try:
            if changes:
                _ = loaded.prefilter  # compiled now, so that a file that is too much for RE2 is refused
        except re2.error:
            raise BadInput(f"{', '.join(map(str, files))}: the patterns together are too large") from None
        return loaded

    def xid(self, number: int) -> Xid:
        return self.xids.get(str(number)) or self.xids[UNKNOWN_XID]

    def may_match(self, message: str) -> bool:
        """Whether a record may mean something. For a message with no prefix, it takes less memory than `prefilter`."""
        line = message.partition("\n")[0].encode(errors="replace")
        return bool(self._selector.matching(line) or patterns.compiled(XID_LINE).match(line))

    def hits(self, line: bytes) -> list[RuleHit]:
        """What matches the start of one line: at most one hit for each rule and role."""
        found: dict[tuple[str, Role], RuleHit] = {}
        for index in self._selector.matching(line):
            name, role, pattern = self._patterns[index]
            if (name, role) not in found and (match := patterns.compiled(pattern).match(line)):
                found[name, role] = RuleHit(name, self.rules[name], role, patterns.groups(match))
        return list(found.values())

    @cached_property
    def _selector(self) -> Selector:
        return Selector(pattern for _, _, pattern in self._patterns)


def _built_in_rules() -> _Values:
    text = "\n".join((DATA / f"{topic}.toml").read_text() for topic in TOPICS)
    return {name: {"code": name, **values} for name, values in tomllib.loads(text)["rules"].items()}


def _trusted(wanted: type, value: Any) -> Any:
    """Reads a built-in value without compiling it."""
    return Duration.parse(value) if wanted is Duration else Patterns([value] if isinstance(value, str) else value)


def _read(files: Sequence[Path]) -> Table:
    site = Table()
    for path in files:
        try:
            if os.geteuid() == 0 and (why := find_trust_problem(str(path))):
                raise BadInput(f"{path}: root refuses these rules: {why}")
            site.merge({normalize_key(key): value for key, value in read_toml(path).items()}, path)
        except OSError as error:
            raise BadInput(f"{path}: cannot read the rules: {error.strerror}") from None
    for key in site.unknown_keys(("rules", "xids")):
        raise site.error(key, f"unknown key; {suggest(key, ('rules', 'xids'))}")
    return site


def _by_name(site: Table, defaults: _Values) -> dict[str, Table]:
    """Each of the site's tables, on top of the built-in values of that name."""
    tables: dict[str, Table] = {}
    for key in site.values:
        name, own = normalize_key(key).replace("_", "-"), site.table(key)
        if name not in tables:
            tables[name] = Table(own.name, own.file)
            tables[name].merge(defaults.get(name, {}), None)
        tables[name].values.update(own.values)
        tables[name].origins.update(own.origins)
    return tables


def _site_rule(name: str, table: Table, built_in: _Values) -> Rule:
    if not any(map(table.find, ("pattern", "message"))):
        problem = "a new rule needs a pattern, and no built-in one has this name"
        raise table.error("", f"{problem}; {suggest(name, built_in)}")
    if not table.find("code"):
        table.merge({"code": as_code(name)}, None)
    rule = decode(table, Rule)
    try:
        rule.verify()
    except OptionError as error:
        raise table.error(error.key, str(error)) from None
    return rule


def _xids(site: Table) -> dict[str, Xid]:
    xids = {}
    for row in (DATA / "xids.tsv").read_text().splitlines():
        if not row.startswith("#"):
            numbers, severity, remedy, flags, message = row.split("\t")
            words = (flag.partition("=") for flag in flags.strip("-").split())
            marks: dict[str, Any] = {key: Culprit(value) if value else True for key, _, value in words}
            xid = Xid(severity=RuleLevel(severity), remedy=Remedy(remedy), message=message, **marks)
            xids.update(dict.fromkeys(numbers.split(), xid))
    for name, table in _by_name(site, {}).items():
        if name != UNKNOWN_XID and not (name.isascii() and name.isdigit() and len(name) < 7):
            raise table.error("", f"expected an Xid's number, as in [xids.63], or [xids.{UNKNOWN_XID}]")
        name = str(int(name)) if name.isdigit() else name
        xids[name] = _site_xid(table, xids.get(name) or xids[UNKNOWN_XID])
    return xids


def _site_xid(table: Table, old: Xid) -> Xid:
    new = decode(table, Xid)
    changes = {key: getattr(new, key) for key in Xid.__struct_fields__ if table.find(key)}
    implied: dict[str, Any] = {"by_text": False} if changes.keys() & {"severity", "remedy"} else {}
    # Either key alone must take effect on an Xid that was harmless, or a job's error.
    if "severity" in changes and old.remedy in (Remedy.RESTART_JOB, Remedy.NONE):
        implied["remedy"] = Remedy.INVESTIGATE
    if "remedy" in changes and (old.severity is RuleLevel.HARMLESS or old.remedy is Remedy.RESTART_JOB):
        implied["severity"] = RuleLevel.WARNING if new.remedy is Remedy.NONE else RuleLevel.CRITICAL
    return msgspec.structs.replace(old, **implied | changes)

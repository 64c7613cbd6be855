"""From the `[checks.NAME]` tables to the checks that run on this node."""

import re

from msgspec.structs import replace

from nodevet.checks import Check
from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.registry import kind_named
from nodevet.config import Table, decode, suggest
from nodevet.errors import BadInput
from nodevet.model import AGENT, GROUPS, OPERATOR, Remedy

MAX_CHECKS = 1000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_DEEP_DEFAULTS = {"fail_after": 1, "recover_after": 1, "timeout": "30m"}


def read_checks(tables: Table, node: str, *, defaults: bool, observing: bool) -> dict[str, Check]:
    if len(tables.values) > MAX_CHECKS:
        raise tables.error("", f"more than the limit of {MAX_CHECKS} checks")
    checks: dict[str, Check] = {}
    for name in dict.fromkeys([*(DEFAULTS if defaults else ()), *tables.values]):
        if not _NAME.fullmatch(name) or name in (OPERATOR, AGENT):
            rule = f"up to 64 letters, digits, _, . and -, and not {OPERATOR!r} or {AGENT!r}"
            raise tables.error(name, f"a check's name is {rule}")
        table = tables.table(name)
        check = _check(name, table)
        here = not check.hosts or _is_listed(node, check.hosts, table)
        if here and check.enabled:
            try:
                checks |= check.parts(name, node, observing)
            except BadInput as error:
                raise tables.error(name, str(error)) from None
        elif not here and defaults and name in DEFAULTS:  # the change was meant for other nodes
            checks[name] = _check(name, Table(table.name))
    if len(checks) > MAX_CHECKS:
        raise tables.error("", f"more than the limit of {MAX_CHECKS} checks")
    return checks


def _check(name: str, table: Table) -> Check:
    default = DEFAULTS.get(name, {})
    key = table.find("kind")
    kind = str(table.values[key]).strip().lower().replace("-", "_") if key else default.get("kind")
    if not kind:
        if stranger := next((key for key in table.values if suggest(key, ["kind"]).startswith("did")), None):
            raise table.error(stranger, "unknown key; did you mean 'kind'?")
        raise table.error("kind", f"this key is required, except to change a default check: {suggest(name, DEFAULTS)}")
    try:
        into = kind_named(kind)
    except BadInput as error:
        raise table.error(key or "kind", str(error)) from None
    # A table with no kind changes the default check of that name; one with a kind replaces it.
    check = decode(_filled(table, {} if key else default), into, ignore=["kind"])
    check.groups = tuple(group.lower() for group in check.groups)
    if check.deep:
        check = replace(decode(_filled(table, _DEEP_DEFAULTS), into, ignore=["kind"]), groups=check.groups)
    for key, least in (("every", 0.05), ("timeout", 0.05), ("fail_after", 1), ("recover_after", 1)):
        if getattr(check, key) < least:
            raise table.error(key, f"must be at least {least}{'s' if least < 1 else ''}")
    if check.remedy is Remedy.RESTART_JOB:
        raise table.error("remedy", 'restart_job opens no fault; for a mild check, write severity = "warning"')
    for group in check.groups:
        if not _NAME.fullmatch(group):
            raise table.error("groups", f"{group!r} is not a group's name; {suggest(group, GROUPS)}")
    return check


def _filled(table: Table, defaults: dict[str, object]) -> Table:
    table.merge({key: value for key, value in defaults.items() if table.find(key) is None}, None)
    return table


def _is_listed(node: str, hosts: str, table: Table) -> bool:
    from nodevet.config.hosts import parse

    try:
        listed = parse(hosts)
        return node.lower() in listed or node.lower().partition(".")[0] in listed
    except BadInput as error:
        raise table.error("hosts", str(error)) from None

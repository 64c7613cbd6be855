"""Turns the `[checks.NAME]` tables into the checks that run on this node.

Several files may each have a table for one check, and `hosts` limits a table to some nodes. "Different hosts" in
docs/reference/configuration.md gives the rules by which they combine.
"""

import contextlib
import re
import socket
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from nodevet.checks import Check
from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.registry import kind_named
from nodevet.config import Table, decode, suggest
from nodevet.config.document import normalize_key
from nodevet.errors import BadInput
from nodevet.model import AGENT, GROUPS, OPERATOR, Remedy

MAX_CHECKS = 1000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_DEEP_DEFAULTS = {"fail_after": 1, "recover_after": 1, "timeout": "30m"}


def read_checks(tables: Table, node: str, *, defaults: bool, observing: bool) -> dict[str, Check]:
    too_many = tables.error("", f"more than the limit of {MAX_CHECKS} checks")
    if len(tables.values) > MAX_CHECKS:
        raise too_many
    checks: dict[str, Check] = {}
    for name in dict.fromkeys([*(DEFAULTS if defaults else ()), *tables.values]):
        if not _NAME.fullmatch(name) or name in (OPERATOR, AGENT):
            rule = f"up to 64 letters, digits, _, . and -, and not {OPERATOR!r} or {AGENT!r}"
            raise tables.error(name, f"a check's name is {rule}")
        check = _CheckTables(name, tables.table(name), is_default=defaults and name in DEFAULTS).check_for(node)
        if check and check.enabled:
            try:
                checks |= check.parts(name, node, observing)
            except BadInput as error:
                raise tables.error(name, str(error)) from None
    if len(checks) > MAX_CHECKS:
        raise too_many
    for check in checks.values():
        check.adopt_options(checks.values())
    return checks


class _Merged(NamedTuple):
    keys: Table
    runs: bool


class _CheckTables:
    """The tables that have one check's name, in the order of their files."""

    def __init__(self, name: str, combined: Table, *, is_default: bool) -> None:
        self._name = name
        self._combined = combined
        self._tables = [Table(combined.name, file) for _, file in combined.layers]
        for table, (values, file) in zip(self._tables, combined.layers, strict=True):
            table.merge(values, file)
        self._limited = [table for table in self._tables if table.find("hosts")]
        # A file with a change for some hosts may come before the file that defines the check.
        with_kind = [table for table in self._tables if table.find("kind")]
        self._defining = None if is_default else (with_kind or self._tables)[0]

    def check_for(self, node: str) -> Check | None:
        """The check as this node has it, if it does. A mistake in a table for other nodes raises `BadInput` too."""
        matching = [table for table in self._limited if _lists_node(table, node)]
        keys, runs = self._merge(matching)
        runs = runs and (bool(matching) or not self._needs_limited_table())
        check = _build_check(self._name, keys) if runs else None
        for table in self._limited:
            if not (runs and matching == [table]):  # else it has just been built
                self._validate(table)
        return check

    def _merge(self, matching: Collection[Table]) -> _Merged:
        """Combines the tables for a node that is in the `hosts` of just those in `matching`."""
        keys = Table(self._combined.name, self._combined.file)
        runs = None if self._defining else True  # None until a table has said where the check runs
        for table in self._tables:
            if table not in self._limited:
                if table is self._defining and runs is None:
                    runs = True
            elif table is self._defining or not _option_names(table):  # its `hosts` says where the check runs
                runs = table in matching
            elif table in matching:  # it is a change for some nodes, and this is one of them
                if table.find("kind") and not runs:  # the keys so far were for other nodes
                    keys = Table(self._combined.name)
                runs = True
            else:
                continue
            if keys.values and (kind := _kind(table)) and kind != _kind(keys):
                _drop_foreign_keys(keys, kind)
            keys.file = table.file
            keys.merge(table.plain(), table.file)
        return _Merged(keys, bool(runs))

    def _needs_limited_table(self) -> bool:
        """Whether only the tables for some hosts give a required key. The check is then meant only for those hosts."""
        if not self._limited or self._is_valid(self._merge([]).keys):
            return False
        return any(self._is_valid(_fill_in(self._merge([]).keys, table.plain())) for table in self._limited)

    def _validate(self, table: Table) -> None:
        """Raises the `BadInput` that the nodes in this table's `hosts` would get."""
        try:
            _build_check(self._name, self._merge([table]).keys)
        except BadInput:
            # It may build on another table that its nodes read too, such as one that changes the kind. A later table
            # that sets the same keys would only hide the mistake.
            at = self._limited.index(table)
            later = [other for other in self._limited[at + 1 :] if not any(map(other.find, _option_names(table)))]
            if not any(self._is_valid(self._merge([table, other]).keys) for other in (*self._limited[:at], *later)):
                raise

    def _is_valid(self, keys: Table) -> bool:
        with contextlib.suppress(BadInput):
            _build_check(self._name, keys)
            return True
        return False


def _drop_foreign_keys(table: Table, kind: str) -> None:
    """Drops the options that only the table's earlier kind has, as its kind changes to `kind`."""
    with contextlib.suppress(BadInput):  # `_build_check` names an unknown kind
        earlier = kind_named(_kind(table) or DEFAULTS.get(table.name.partition(".")[2], {}).get("kind") or kind)
        foreign = {*earlier.__struct_fields__} - {*kind_named(kind).__struct_fields__}
        table.values = {key: value for key, value in table.values.items() if normalize_key(key) not in foreign}


def _option_names(table: Table) -> list[str]:
    return [normalize_key(key) for key in table.unknown_keys(["hosts"])]


def _kind(table: Table) -> str:
    return normalize_key(str(table.values[key])) if (key := table.find("kind")) else ""


def _build_check(name: str, table: Table) -> Check:
    default = DEFAULTS.get(name, {})
    key = table.find("kind")
    kind = _kind(table) if key else default.get("kind", "")
    if not kind and not key:
        if misspelt := next((key for key in table.values if suggest(key, ["kind"]).startswith("did")), None):
            raise table.error(misspelt, "unknown key; did you mean 'kind'?")
        raise table.error("kind", f"this key is required, except to change a default check: {suggest(name, DEFAULTS)}")
    try:
        into = kind_named(kind)
    except BadInput as error:
        raise table.error(key or "kind", str(error)) from None
    # A table with no kind changes the default check of that name; one with a kind replaces it.
    check = decode(_fill_in(table, {} if key else default), into, ignore=["kind"])
    check.groups = tuple(group.lower() for group in check.groups)
    if check.deep:
        check = replace(decode(_fill_in(table, _DEEP_DEFAULTS), into, ignore=["kind"]), groups=check.groups)
    for key, least in (("every", 0.05), ("timeout", 0.05), ("fail_after", 1), ("recover_after", 1)):
        if getattr(check, key) < least:
            raise table.error(key, f"must be at least {least}{'s' if least < 1 else ''}")
    if check.remedy is Remedy.RESTART_JOB:
        raise table.error("remedy", 'restart_job opens no fault; for a mild check, write severity = "warning"')
    for group in check.groups:
        if not _NAME.fullmatch(group):
            raise table.error("groups", f"{group!r} is not a group's name; {suggest(group, GROUPS)}")
    return check


def _fill_in(table: Table, defaults: dict[str, object]) -> Table:
    """Adds those of the defaults that the table lacks."""
    table.merge({key: value for key, value in defaults.items() if table.find(normalize_key(key)) is None}, None)
    return table


def _lists_node(table: Table, node: str) -> bool:
    from nodevet.config.hosts import includes

    key = table.find("hosts") or ""
    if not isinstance(hosts := table.values[key], str):
        raise table.error(key, 'must be one string, such as "gpu[001-064],login*"')
    full_name = socket.gethostname() if socket.gethostname().partition(".")[0] == node else node
    try:
        return not hosts.strip() or includes(hosts, full_name)
    except BadInput as error:
        raise table.error(key, str(error)) from None

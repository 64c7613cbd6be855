"""From the `[checks.NAME]` tables to the checks that run on this node."""

import contextlib
import re
import socket
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from nodevet.checks import Check
from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.registry import kind_named
from nodevet.config import Table, decode, suggest
from nodevet.config.document import normal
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
        check = _for_node(name, tables.table(name), node, is_default=defaults and name in DEFAULTS)
        if check and check.enabled:
            try:
                checks |= check.parts(name, node, observing)
            except BadInput as error:
                raise tables.error(name, str(error)) from None
    if len(checks) > MAX_CHECKS:
        raise tables.error("", f"more than the limit of {MAX_CHECKS} checks")
    return checks


def _for_node(name: str, table: Table, node: str, *, is_default: bool) -> Check | None:
    """The check as this node has it, if it has. A mistake in a table that is meant for other nodes counts too."""
    layers = [Table(table.name, file) for _, file in table.layers]
    for layer, (values, file) in zip(layers, table.layers, strict=True):
        layer.merge(values, file)
    limited = [layer for layer in layers if layer.find("hosts")]
    ours = [layer for layer in limited if _is_listed(node, layer)]
    merged, runs = _merge(table, layers, ours, is_default)
    if runs and not ours and limited and not _is_sound(name, _merge(table, layers, ours, is_default)[0]):
        # If only the tables for some hosts give a required key, the check is meant only for those hosts.
        completed = (_filled(_merge(table, layers, ours, is_default)[0], layer.plain()) for layer in limited)
        runs = not any(_is_sound(name, each) for each in completed)
    check = _check(name, merged) if runs else None
    for at, layer in enumerate(limited):
        if runs and ours == [layer]:
            continue
        try:
            _check(name, _merge(table, layers, [layer], is_default)[0])
        except BadInput:
            # It may build on another table that its nodes read too, such as one that changes the kind.
            later = [other for other in limited[at + 1 :] if not any(map(other.find, _own_keys(layer)))]
            others = [*limited[:at], *later]
            if not any(_is_sound(name, _merge(table, layers, [layer, other], is_default)[0]) for other in others):
                raise
    return check


def _merge(table: Table, layers: Sequence[Table], ours: Collection[Table], is_default: bool) -> tuple[Table, bool]:
    """The keys for a node that is in the `hosts` of just the tables in `ours`, and whether the check runs there."""
    merged = Table(table.name, table.file)
    runs = True if is_default else None  # None until a table has said where
    # A file with a change for some hosts may come before the file that defines the check.
    defining = None if is_default else next((layer for layer in layers if layer.find("kind")), layers[0])
    for layer in layers:
        if not layer.find("hosts"):
            if layer is defining and runs is None:
                runs = True
        elif layer is defining or not _own_keys(layer):
            runs = layer in ours
        elif layer in ours:
            if layer.find("kind") and not runs:  # the keys so far were for other nodes
                merged = Table(table.name)
            runs = True
        else:
            continue
        if merged.values and (kind := _kind(layer)) and kind != _kind(merged):
            _drop_foreign_keys(merged, kind)
        merged.file = layer.file
        merged.merge(layer.plain(), layer.file)
    return merged, bool(runs)


def _drop_foreign_keys(table: Table, kind: str) -> None:
    """When the kind changes, the options that only the earlier kind has go with it."""
    with contextlib.suppress(BadInput):  # `_check` names an unknown kind
        earlier = kind_named(_kind(table) or DEFAULTS.get(table.name.partition(".")[2], {}).get("kind") or kind)
        foreign = {*earlier.__struct_fields__} - {*kind_named(kind).__struct_fields__}
        table.values = {key: value for key, value in table.values.items() if normal(key) not in foreign}


def _own_keys(layer: Table) -> list[str]:
    return [normal(key) for key in layer.strangers(["hosts"])]


def _kind(table: Table) -> str:
    return normal(str(table.values[key])) if (key := table.find("kind")) else ""


def _is_sound(name: str, table: Table) -> bool:
    with contextlib.suppress(BadInput):
        _check(name, table)
        return True
    return False


def _check(name: str, table: Table) -> Check:
    default = DEFAULTS.get(name, {})
    key = table.find("kind")
    kind = _kind(table) if key else default.get("kind")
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
    table.merge({key: value for key, value in defaults.items() if table.find(normal(key)) is None}, None)
    return table


def _is_listed(node: str, layer: Table) -> bool:
    from nodevet.config.hosts import includes

    key = layer.find("hosts") or ""
    if not isinstance(hosts := layer.values[key], str):
        raise layer.error(key, 'must be one string, such as "gpu[001-064],login*"')
    full_name = socket.gethostname() if socket.gethostname().partition(".")[0] == node else node
    try:
        return not hosts.strip() or includes(hosts, full_name)
    except BadInput as error:
        raise layer.error(key, str(error)) from None

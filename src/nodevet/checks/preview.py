"""Describes a configured check, for `doctor --node`."""

import shlex
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from nodevet.checks.base import Check
from nodevet.model import Mode, Severity

# The first three have columns. Each line of NHC's is a check of its own, and `lines` would repeat them all.
_LEFT_OUT = ("mode", "severity", "every", "hosts", "lines")


class CheckPreview(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    mode: Mode
    severity: Severity
    runs: str  # when
    options: dict[str, str]  # those that differ from the kind's defaults


def preview(name: str, check: Check, agent_mode: Mode) -> CheckPreview:
    return CheckPreview(
        name=name,
        kind=check.kind,
        mode=Mode.OBSERVE if check.observes else agent_mode,
        severity=check.severity,
        runs="as a test" if check.deep else f"every {check.every}",
        options={
            field.name: _spell(list(value) if field.name == "env" else value)  # a variable may hold a secret
            for field in msgspec.structs.fields(check)
            if field.name not in _LEFT_OUT and (value := getattr(check, field.name)) != _default(field)
        },
    )


def _default(field: msgspec.structs.FieldInfo) -> object:
    return field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()


def _spell(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{key}:{each}" for key, each in value.items())
    if isinstance(value, list | tuple):
        return shlex.join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)

"""The types that all of nodevet shares, as plain data. Their JSON is public interface."""

# The names below are this package's interface.
# mypy: implicit-reexport
# ruff: noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING

from nodevet.model.subjects import DEVICE_KINDS, PCI_ADDRESS, Abilities, DeviceKind, Subject
from nodevet.model.text import MAX_EVIDENCE, MAX_MESSAGE, as_code, format_utc, one_line

# These modules load when one of their names is first asked for, since `nodevet nhc` has no time for msgspec.
_ON_DEMAND = ("words", "devices", "measurements", "findings", "history", "holds", "reports", "verdicts")

if TYPE_CHECKING:
    from nodevet.model.devices import Device
    from nodevet.model.findings import CheckResult, Fault, Finding, Occurrence
    from nodevet.model.history import Blame, Event, Spell
    from nodevet.model.holds import Hold, HoldKind, JobCount, JobCountState, Maintenance
    from nodevet.model.measurements import Basis, Better, ComparedMeasurement, Comparison, Measurement, Norm
    from nodevet.model.reports import ActiveTestProgress, ActiveTestReport, Problem, Tested, Untested
    from nodevet.model.verdicts import Decision, Gpu, Granted, Refused, Silence, Verdict
    from nodevet.model.words import (
        AGENT,
        ASK_FOR_RESET,
        AWAIT_TESTS,
        DEEP,
        EVERY_QUICK,
        GROUPS,
        MIRROR_UNREAD,
        NEW_NODE,
        OPERATOR,
        PART_REPLACED,
        WITHDRAWN,
        ClearsOn,
        Culprit,
        EventType,
        Mode,
        Outcome,
        Remedy,
        Scope,
        Severity,
        State,
    )
else:

    def __getattr__(name):
        for module in _ON_DEMAND:
            if name in (names := vars(import_module(f"{__name__}.{module}"))):
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

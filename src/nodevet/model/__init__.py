"""The types that all of nodevet shares, as plain data. Their JSON is public interface."""

# The names below are this package's interface.
# mypy: implicit-reexport
# ruff: noqa: F401
from nodevet.model.findings import CheckResult, Fault, Finding, Occurrence
from nodevet.model.history import Blame, Event, Spell
from nodevet.model.holds import Hold, HoldKind, JobCount, JobCountState, Maintenance
from nodevet.model.measurements import Basis, Better, ComparedMeasurement, Comparison, Measurement, Norm
from nodevet.model.reports import ActiveTestProgress, ActiveTestReport, Problem, Tested, Untested
from nodevet.model.subjects import DEVICE_KINDS, PCI_ADDRESS, Abilities, Device, DeviceKind, Subject
from nodevet.model.text import MAX_EVIDENCE, MAX_MESSAGE, as_code, format_utc, one_line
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

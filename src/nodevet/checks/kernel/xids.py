"""Interprets an Xid by its number and, for a few, by the text after it.

That text starts with a process name, which its owner chose. Each pattern here is longer than a name can be.
"""

from datetime import datetime

from msgspec.structs import replace

from nodevet.checks.kernel import nvlink5
from nodevet.checks.kernel.meaning import RuleLevel, Xid
from nodevet.checks.kernel.patterns import compiled
from nodevet.checks.kernel.rules import XID_LINE, Rules
from nodevet.model import ASK_FOR_RESET, MAX_EVIDENCE, Finding, Occurrence, Outcome, Remedy, Subject

CONTAINED = 94
ACTION_CHANGED = 154
NVLINK5 = range(144, 151)

_NEEDS_RESET = r"RST: (?:Yes, D-RST: |No, D-RST: Yes)"
_CHANGE = r"recovery action changed from 0x([0-9a-fA-F]{1,8})(?: \([^)]*\))? to 0x([0-9a-fA-F]{1,8})"
# By number, because the labels differ between drivers.
ACTIONS = {
    1: (Remedy.RESET_GPU, "a reset"),
    2: (Remedy.REBOOT, "a reboot"),
    3: (Remedy.RESET_GPU, "peer traffic to stop"),
    4: (Remedy.RESET_GPU, "a drain and a reset"),
    5: (Remedy.INVESTIGATE, "recovery of the IMEX domain"),
    6: (Remedy.RESET_GPU, "a bus reset"),
    7: (Remedy.REBOOT, "a reboot of the system"),
}


def judge_xid(rules: Rules, subject: str, number: int, time: datetime) -> Finding | None:
    """The finding for an event of NVML. That has no text, so it is the mildest thing that the number can mean."""
    xid = rules.xid(number)
    if xid.by_text and number != CONTAINED:
        return None
    return _finding(xid, subject, number, time, f"NVML event: Xid {number}")


def read_xid(rules: Rules, record: bytes, time: datetime) -> Finding | None:
    """The finding for a record of the kernel log, or None if that is harmless or no Xid."""
    if not (line := compiled(XID_LINE).match(record)):
        return None
    subject, number = Subject.gpu(line[1].decode()), int(line[2])
    xid, text, evidence = rules.xid(number), record[line.end() :], record[:MAX_EVIDENCE].decode(errors="replace")
    if not (xid.enabled and xid.by_text):
        return _finding(xid, subject, number, time, evidence)
    if number in NVLINK5:
        xid = nvlink5.interpret(xid, number, text)
    elif number == CONTAINED and compiled(_NEEDS_RESET).search(text):
        xid = replace(xid, severity=RuleLevel.CRITICAL, remedy=Remedy.RESET_GPU, message="an error that needs a reset")
    elif number == ACTION_CHANGED and (change := compiled(_CHANGE).search(text)):
        old, new = int(change[1], 16), int(change[2], 16)
        if not new:
            return _recovered(subject, time, evidence, reset=old in ASK_FOR_RESET) if old else None
        remedy, action = ACTIONS.get(new, (Remedy.INVESTIGATE, f"recovery action {new}"))
        xid = replace(xid, severity=RuleLevel.CRITICAL, remedy=remedy, message=f"the driver asks for {action}")
    return _finding(xid, subject, number, time, evidence)


def _finding(xid: Xid, subject: str, number: int, time: datetime, evidence: str) -> Finding | None:
    if not xid.enabled or xid.severity is RuleLevel.HARMLESS:
        return None
    message = f"GPU {subject.removeprefix('gpu:')}: {xid.message} (Xid {number})"
    return xid.finding(subject, f"xid-{number}", message, time, evidence, recovers=number == ACTION_CHANGED)


def _recovered(subject: str, time: datetime, evidence: str, *, reset: bool) -> Finding:
    message = f"GPU {subject.removeprefix('gpu:')}: the driver no longer asks for recovery (Xid {ACTION_CHANGED})"
    code = f"xid-{ACTION_CHANGED}"
    return Finding(subject, Outcome.PASS, code, message, evidence=evidence, occurrence=Occurrence(time), reset=reset)

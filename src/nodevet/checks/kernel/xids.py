"""Interprets an Xid by its number and, for a few, by the text after it.

That text starts with a process name, which its owner chose. Each pattern but `_SHORT` is longer than a name can be.
"""

from datetime import datetime

from msgspec.structs import replace

from nodevet.checks.kernel.meaning import RuleLevel, Xid
from nodevet.checks.kernel.patterns import compiled, groups
from nodevet.checks.kernel.rules import XID_LINE, Rules
from nodevet.model import ASK_FOR_RESET, MAX_EVIDENCE, Finding, Occurrence, Outcome, Remedy, Subject

CONTAINED = 94
UNCONTAINED = 95
BAD_PEER_ACCESS = "xid-137"  # a job's bug, which gives an Xid 94 with no bad memory
ACTION_CHANGED = 154
DRAIN_AND_RESET = 4  # a recovery action
NVLINK5 = range(144, 151)

_NEEDS_RESET = r"RST: (?:Yes, D-RST: |No, D-RST: Yes)"
_RESET_AFTER_DRAIN = r"RST: No, D-RST: Yes"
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

# For Xids 144 to 150, which are about NVLink 5.
_SEVERITY = r"(?P<unit>\w+) +(?P<severity>Fatal|Non-?[fF]atal)\b"
# The full form is longer than a process name. A shorter one is believed only where no name comes before it.
_FULL = _SEVERITY + r" +XC\d+ +i\d+ +Link +(?P<link>-?\d+)(?: *\((?P<info>0x[0-9a-f]+),? +(?P<status>0x[0-9a-f]+))?"
_SHORT = r",? *(?:pid='<unknown>', name=<unknown>, )?" + _SEVERITY

_JOB_STATUS_BITS = {"RLW_REMAP": 0x3F, "RLW_SRC_TRACK": 0xC}  # if these need a reset, an Xid 154 says so
_LINK_DOWN = ("NETIR_LINK_EVT", "NETIR_LINK_DOWN")
_IGNORED_REASONS = (38, 40)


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
    drains = number in (CONTAINED, UNCONTAINED) and bool(compiled(_RESET_AFTER_DRAIN).search(text))
    if not (xid.enabled and xid.by_text):
        return _finding(xid, subject, number, time, evidence, drains=drains)
    if number in NVLINK5:
        xid = _interpret_nvlink5(xid, number, text)
    elif number == CONTAINED and compiled(_NEEDS_RESET).search(text):
        xid = replace(xid, severity=RuleLevel.CRITICAL, remedy=Remedy.RESET_GPU, message="an error that needs a reset")
    elif number == ACTION_CHANGED and (change := compiled(_CHANGE).search(text)):
        old, new = int(change[1], 16), int(change[2], 16)
        if not new:
            return _recovered(subject, time, evidence, reset=old in ASK_FOR_RESET) if old else None
        remedy, action = ACTIONS.get(new, (Remedy.INVESTIGATE, f"recovery action {new}"))
        xid = replace(xid, severity=RuleLevel.CRITICAL, remedy=remedy, message=f"the driver asks for {action}")
        drains = new == DRAIN_AND_RESET
    return _finding(xid, subject, number, time, evidence, drains=drains)


def _finding(
    xid: Xid, subject: str, number: int, time: datetime, evidence: str, *, drains: bool = False
) -> Finding | None:
    """The finding for an Xid. `drains` says that the driver wants its reset only once running work has ended."""
    if not xid.enabled or xid.severity is RuleLevel.HARMLESS:
        return None
    message = f"GPU {subject.removeprefix('gpu:')}: {xid.message} (Xid {number})"
    finding = xid.finding(subject, f"xid-{number}", message, time, evidence, recovers=number == ACTION_CHANGED)
    if number == CONTAINED and finding.occurrence:
        finding = replace(finding, occurrence=replace(finding.occurrence, job_causes=(BAD_PEER_ACCESS,)))
    return replace(finding, lets_jobs_finish=True) if drains and xid.remedy is Remedy.RESET_GPU else finding


def _recovered(subject: str, time: datetime, evidence: str, *, reset: bool) -> Finding:
    message = f"GPU {subject.removeprefix('gpu:')}: the driver no longer asks for recovery (Xid {ACTION_CHANGED})"
    code = f"xid-{ACTION_CHANGED}"
    return Finding(subject, Outcome.PASS, code, message, evidence=evidence, occurrence=Occurrence(time), reset=reset)


def _interpret_nvlink5(xid: Xid, number: int, text: bytes) -> Xid:
    """Goes by the severity that the line gives, with the exceptions in NVIDIA's catalogue."""
    if not (match := compiled(_FULL).search(text) or compiled(_SHORT).match(text)):
        return xid
    line = groups(match)
    unit, info, status = line["unit"], int(line.get("info", "0"), 16), int(line.get("status", "0"), 16)
    link = int(line.get("link", -1))
    message = xid.message + (f" on link {link}" if link >= 0 else "")
    fatal = line["severity"] == "Fatal"
    if number == 145 and status and not status & ~_JOB_STATUS_BITS.get(unit, 0):
        return replace(xid, remedy=Remedy.RESTART_JOB, message=f"a job's {message}")
    if number == 149 and unit in _LINK_DOWN and (info >> 20) & 0x3F in _IGNORED_REASONS:
        return replace(xid, message=f"{message} that needs no action")
    if number == 145 and unit == "RLW_RXPIPE" and status & 0x7 and info & _reset_bit(info):
        fatal = True
    if fatal:
        return replace(xid, severity=RuleLevel.CRITICAL, remedy=Remedy.RESET_GPU, message=f"fatal {message}")
    return replace(xid, message=f"non-fatal {message}")


def _reset_bit(info: int) -> int:
    """The bit that asks for a reset. It lies just above the unit's number, which is wider before driver 575."""
    return 1 << 10 if info & 0x3FF == 0xC2 else 1 << 7

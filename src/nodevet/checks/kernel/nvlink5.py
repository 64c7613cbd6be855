"""Interprets Xids 144 to 150 by the severity that the line gives, with the exceptions in NVIDIA's catalogue."""

from msgspec.structs import replace

from nodevet.checks.kernel.meaning import RuleLevel, Xid
from nodevet.checks.kernel.patterns import compiled, groups
from nodevet.model import Remedy

_SEVERITY = r"(?P<unit>\w+) +(?P<severity>Fatal|Non-?[fF]atal)\b"
# The full form is longer than a process name. A shorter one is believed only where no name comes before it.
_FULL = _SEVERITY + r" +XC\d+ +i\d+ +Link +(?P<link>-?\d+)(?: *\((?P<info>0x[0-9a-f]+),? +(?P<status>0x[0-9a-f]+))?"
_SHORT = r",? *(?:pid='<unknown>', name=<unknown>, )?" + _SEVERITY

_JOB_STATUS_BITS = {"RLW_REMAP": 0x3F, "RLW_SRC_TRACK": 0xC}  # if these need a reset, an Xid 154 says so
_LINK_DOWN = ("NETIR_LINK_EVT", "NETIR_LINK_DOWN")
_IGNORED_REASONS = (38, 40)


def interpret(xid: Xid, number: int, text: bytes) -> Xid:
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

"""What each error of DCGM means for the node. The numbers are those of `dcgmError_t`, up to DCGM 4.6.

DCGM's own severity can't decide. It calls a narrow PCIe link a matter of configuration, and asks for a reset because
of a graphics process.
"""

import re
from typing import NamedTuple

from nodevet.checks.dcgmi.report import DiagError, DiagTest
from nodevet.checks.kernel.meaning import RuleLevel
from nodevet.checks.kernel.rules import Rules
from nodevet.checks.vendor.cuda_errors import find_hardware_remedy
from nodevet.model import Outcome, Remedy


class ErrorMeaning(NamedTuple):
    outcome: Outcome
    code: str = ""
    remedy: Remedy = Remedy.NONE


def _failure(code: str, remedy: Remedy = Remedy.INVESTIGATE) -> ErrorMeaning:
    return ErrorMeaning(Outcome.FAIL, code, remedy)


SET_UP = ErrorMeaning(Outcome.UNKNOWN)
NOT_RUN = ErrorMeaning(Outcome.SKIP)
OTHER_FAILURE = _failure("dcgm-failed")
OTHER_WARNING = ErrorMeaning(Outcome.WARN, "dcgm-failed")
_SETTING = ErrorMeaning(Outcome.WARN, "dcgm-setting")
_WRONG_ANSWER = _failure("wrong-answer")
_WORN_OUT = _failure("dcgm-memory", Remedy.REPLACE)
_FAULTY_MEMORY, NO_MEMORY, _XID = 52, 56, 101

# Each meaning with its errors' numbers, and with a pattern for their texts, which is all that DCGM gives before 3.3.
_MEANINGS: dict[ErrorMeaning, tuple[tuple[int, ...], str]] = {
    NOT_RUN: ((48, 55, 60, 68, 74, 78, 117), r"test is skipped|was skipped|\bSkipping\b"),
    _SETTING: (
        (25, 28, 29),
        r"graphics contexts open|performance-limiting environment|Persistence mode for GPU \d+ is",
    ),
    _WRONG_ANSWER: (
        (_FAULTY_MEMORY, 58, 79, 86, 87, 111, 113, 114, 115, 116),
        r"faulty memory elements|memory mismatch|miscompare|unsuccessfully (written|wrote)|NaN-value|during memtest",
    ),
    _WORN_OUT: ((7, 8, 80, 118, 132), r"retired pages (have been|due to)|row remapping failed"),
    _failure("dcgm-memory", Remedy.RESET_GPU): (
        (4, 6, 57, 81, 83, 84, 85, 103, 106),
        r"double-bit ECC|ecc_dbe|pending (retired page|page retirement)|rows were remapped|remappings are pending"
        r"|uncontained error",
    ),
    _failure("dcgm-memory"): ((102, 105), r"ecc_sbe"),
    ErrorMeaning(Outcome.WARN, "dcgm-memory"): ((5, 131), r"single-bit ECC"),
    _failure("dcgm-pcie"): ((3, 45, 46, 98, 104, 107), r"PCIe?[ _]replay|PCI link (generation|width)"),
    _failure("dcgm-nvswitch", Remedy.REBOOT): ((15, 109), r"\bfatal (errors on )?NvSwitch"),
    ErrorMeaning(Outcome.WARN, "dcgm-nvswitch"): ((16,), r"nonfatal errors on NvSwitch"),
    _failure("dcgm-nvswitch"): ((17, 88, 100), r"NvSwitch.{0,60} (down|are up)"),
    _failure("dcgm-nvlink"): ((13, 14, 70, 71, 99, 119, 121), r"NvLink errors|NvLink link \d+ is|NvLinks are up"),
    _failure("dcgm-thermal"): (
        (10, 40, 41, 42, 43),
        r"thermal violation|maximum allowed temperature|Clocks (are being throttled|event) for",
    ),
    _failure("dcgm-power"): ((63,), r"did not reach desired power"),
    ErrorMeaning(Outcome.WARN, "dcgm-power"): ((12,), r"power violation"),
    _failure("dcgm-slow"): (
        (30, 31, 50, 62, 110),
        r"minimum required bandwidth|maximum allowed latency|desired stress level|only achieved a memory bandwidth",
    ),
    _failure("dcgm-xid"): ((_XID,), r"Detected XID"),
    _failure("dcgm-recovery", Remedy.RESET_GPU): ((125, 127, 128), ""),
    _failure("dcgm-recovery", Remedy.REBOOT): ((120, 126), ""),
    OTHER_FAILURE: ((9, 33, 34, 35, 36, 38, 39, 95), r"corrupt InfoROM"),
    SET_UP: (
        (
            *(11, 19, 21, 26, 27, 32, 37, 44, 47, 49, 53, 64, 65, 67, 69, 77, 82, 97, 130),  # DCGM's own trouble
            *(18, 20, 22, 23, 24, 89, 90, 91, 92, 93, 94, 96, 124),  # files, libraries, permissions and programs
            *(51, 54, NO_MEMORY, 59, 66, 73, 129),  # CUDA and NCCL, unless the text shows bad hardware
            *(61, 72, 75, 76, 108, 112, 122, 123),  # modes, limits and the fabric's services
        ),
        r"could not be accessed|number of devices NVML|Cannot (open library|get pointer|allocate|reliably)|permission"
        r"|on the (deny|black)list|Could not (connect|query)|Couldn't allocate|Error (using|calling)|API call|aborted"
        r"|internal error|CUDA context|corresponding CUDA device|Unable to (generate|get|add)|Enforced power limit"
        r"|Bad parameter|pending state|No (valid GPUs|\w+ clocks)|busy or unavailable|out of memory|fabric ?manager"
        r"|not supported by this API|only return up to|restore GPU state",
    ),
}
BY_ID = {number: meaning for meaning, (numbers, _) in _MEANINGS.items() for number in numbers}
# For an error that is newer than the table: `dcgmErrorSeverity_t`, and then `dcgmErrorCategory_t`.
_BY_SEVERITY = {1: OTHER_WARNING, 2: OTHER_FAILURE, 5: SET_UP, 6: _failure("dcgm-recovery", Remedy.RESET_GPU)}
_SOFTWARE_CATEGORIES = (3, 4, 6, 7, 8, 16)
_SOFTWARE_TESTS = {  # of DCGM 3, for an error with no number and with a text that we don't know
    r"Persistence|Environment|Graphics": _SETTING,
    r"(Deny|Black)list|Library|Permissions": SET_UP,
}


def interpret_error(error: DiagError, test: DiagTest) -> ErrorMeaning | None:
    """What the error means, or None if nothing about it is known."""
    meaning = BY_ID.get(error.id) or _find_by_text(error.text) or _find_by_class(error, test)
    if meaning in (SET_UP, None):
        return _find_hardware_cause(error.text) or meaning
    if "memory copy utilization" in error.text:  # 4.5 says so of a GPU that its own previous test still occupies
        return SET_UP
    if error.id == _FAULTY_MEMORY and test.is_software:  # the GPU's flag that its memory can't be repaired
        return _WORN_OUT
    if meaning == BY_ID[_XID] and (xid := re.search(r"XID (\d{1,5})", error.text)):
        return _interpret_xid(int(xid[1]))
    return meaning


def _find_by_text(text: str) -> ErrorMeaning | None:
    """Goes by the pattern that matches first, since DCGM's advice follows the error itself."""
    patterns = ((meaning, pattern) for meaning, (_, pattern) in _MEANINGS.items() if pattern)
    found = {meaning: match.start() for meaning, pattern in patterns if (match := re.search(pattern, text, re.I))}
    return min(found, key=found.__getitem__, default=None)


def _find_by_class(error: DiagError, test: DiagTest) -> ErrorMeaning | None:
    if error.severity in _BY_SEVERITY:
        return _BY_SEVERITY[error.severity]
    if error.category in _SOFTWARE_CATEGORIES:
        return SET_UP
    return next((meaning for name, meaning in _SOFTWARE_TESTS.items() if re.search(name, test.name)), None)


def _find_hardware_cause(text: str) -> ErrorMeaning | None:
    """Finds the failure in an error that only passes on what CUDA, nccl-tests or nvbandwidth said."""
    if re.search(r"Out of bounds values *: *[1-9]|h_errorFlag == 0", text):
        return _WRONG_ANSWER
    if re.search(r"Avg bus bandwidth.{0,40}FAILED", text):
        return _failure("dcgm-slow")
    remedy = find_hardware_remedy(text)
    return _failure("cuda-error", remedy) if remedy else None


def _interpret_xid(number: int) -> ErrorMeaning:
    xid = Rules.load().xid(number)
    if xid.remedy is Remedy.RESTART_JOB:  # the only job was DCGM's test
        return _failure("dcgm-xid")
    if xid.severity is RuleLevel.CRITICAL:
        return _failure("dcgm-xid", xid.remedy)
    return ErrorMeaning(Outcome.WARN, "dcgm-xid")

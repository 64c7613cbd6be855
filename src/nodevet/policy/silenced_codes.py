"""Keeps a failure whose code is silenced from holding the subject's other faults open."""

from msgspec.structs import replace

from nodevet.model import Finding, Outcome
from nodevet.policy.effect import is_failure, options_of
from nodevet.policy.record import Record, TrackedFault

# By kind, the codes after which the check still looks at all else. Any other failure, such as a hang or a script's,
# may have stopped it short, and is no evidence that another fault is mended.
_HIDES_NOTHING = {
    "disk_space": {"disk-full", "inodes-full"},
    "mount": {"mount-options", "mount-errors", "mount-unwritable"},
    "swap": {"swap-size", "swap-low"},
    "edac": {"memory-uncorrected", "memory-corrected"},
    "infiniband": {"ib-rate", "ib-no-verbs", "ib-flapping", "ib-errors", "ib-counter-full"},
    "pcie": {"pcie-width", "pcie-speed", "pcie-fatal", "pcie-errors"},
    "gpu": {
        *("gpu-slowdown", "pcie-width", "pcie-speed", "nvlink-down", "nvlink-errors", "xgmi-down", "ecc-corrected"),
        *("remap-failed", "retired-pages", "sram-threshold", "gpu-memory", "gpu-vbios", "gpu-compute-mode"),
        *("gpu-clocks", "ras-corrected"),
    },
}


def is_code_silenced(record: Record, check: str, finding: Finding) -> bool:
    return any(
        each.code and each.covers(check, finding.subject, finding.code, logged=False) for each in record.fault_silences
    )


def as_evidence(record: Record, check: str, finding: Finding, tracked: TrackedFault) -> Finding:
    """What a finding says about this fault: a pass, if it is another failure that is silenced and hides nothing."""
    if finding.subject != tracked.subject or finding.code == tracked.code or not is_failure(finding):
        return finding
    hides_nothing = finding.code in _HIDES_NOTHING.get(options_of(record, check).kind, ())
    excused = hides_nothing and is_code_silenced(record, check, finding)
    return replace(finding, outcome=Outcome.PASS) if excused else finding

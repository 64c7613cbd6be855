"""Tells the findings that prove broken hardware, which the hub's `max_out` never keeps in service.

The rule: one of nodevet's own kinds has read that a device is gone, is dead, has had an error that it could not
correct, or gives wrong answers. A timeout, a slowdown, a driver that doesn't start, or a number that differs from the
configuration may have one cause on all nodes, and so proves nothing.
"""

import re
from fnmatch import fnmatchcase

from nodevet.model import Finding, Outcome, Remedy
from nodevet.policy.plan import KnownCheck

# A script, a line of NHC's or a plug-in may give any code, so only these kinds are believed.
_READ_HARDWARE = {
    *("kernel_log", "gpu", "drive", "edac", "pcie", "infiniband"),
    *("cpu_speed", "memory_speed", "drive_speed", "pytorch", "dcgmi", "nccl_tests", "nvbandwidth"),
}
_GONE = {
    *("gpu-lost", "gpu-missing", "gpu-unreachable", "ethernet-lost", "pcie-unreachable"),
    *("drive-offline", "disk-offline", "raid-volume-offline"),
}
_DEAD = {
    *("gpu-power", "gpu-unpowered", "gpu-interrupts", "reset-required", "gpu-reset-required", "recovery-action"),
    *("nvlink-degraded", "nvswitch-failed", "amdgpu-reset-failed", "amdgpu-self-test-failed", "gaudi-unusable"),
    *("mlx5-unhealthy", "vf-unhealthy", "cxi-failed", "hfi1-failed", "bnxt-failed", "ethernet-reset-failed"),
    *("overheated", "amdgpu-overheated", "cxi-overheated", "hfi1-overheated", "ethernet-overheated"),
    *("drive-dead", "drive-failing", "nvme-dead", "raid-failed", "raid-controller-dead", "sas-controller-dead"),
}
_UNCORRECTED = {
    *("ecc-uncorrected", "remap-failed", "retired-pages", "sram-threshold", "ras-uncorrected"),
    *("amdgpu-uncorrectable", "amdgpu-bad-pages", "hfi1-uncorrected", "disk-medium-error", "io-error"),
    *("memory-uncorrected", "memory-poisoned", "machine-check", "machine-check-decoded", "firmware-fatal"),
    *("pcie-fatal", "pcie-device-not-recovered", "pcie-recovery-failed", "iommu-hardware-error"),
}
PROOFS = {*_GONE, *_DEAD, *_UNCORRECTED, "wrong-answer"}
# These also stand for less than the configuration asks for. They prove something only if the node has had more.
PROOFS_IF_LOST = {"nvlink-down", "xgmi-down", "ib-missing", "pcie-missing"}
# A vendor's test gives these for many errors. Its kind asks for a repair only for those of the hardware.
PROOFS_IF_REPAIRED = {"cuda-error", "dcgm-memory", "dcgm-nvswitch", "dcgm-recovery"}
_XID = re.compile(r"s?xid-\d+")


def proves_hardware(finding: Finding, check: KnownCheck) -> bool:
    """Whether the finding, as its check gave it, proves broken hardware. What the site makes of it doesn't count."""
    if finding.outcome is not Outcome.FAIL or check.kind not in _READ_HARDWARE:
        return False
    if finding.occurrence and any(fnmatchcase(f"{finding.code} {finding.message}", each) for each in check.site_rules):
        return False
    if finding.code in PROOFS_IF_LOST:
        return finding.lost
    return is_proof(finding.code, finding.remedy)


def is_proof(code: str, remedy: Remedy) -> bool:
    """Whether a failure with this code and remedy proves broken hardware, if one of our own kinds found it."""
    if code in PROOFS_IF_REPAIRED:
        return remedy in (Remedy.RESET_GPU, Remedy.REBOOT, Remedy.REPLACE)
    return code in PROOFS or bool(_XID.fullmatch(code))

"""Judges an AMD GPU by its error counts in sysfs."""

from datetime import UTC, datetime

from msgspec.structs import replace

from nodevet.checks import failed, passed, unknown, warned
from nodevet.checks.gpu.known import KnownGpu, gpu_name
from nodevet.checks.gpu.options import GpuOptions
from nodevet.host.amdgpu import AmdCard
from nodevet.model import Finding, Occurrence


def judge(options: GpuOptions, subject: str, card: AmdCard, known: KnownGpu, now: float) -> list[Finding]:
    name, window, findings = gpu_name(subject, known.device), options.window, []
    notes = options.notes
    rises = {
        (block, kind): notes.increase(subject, f"{block} ue", n)
        if kind == "ue"
        else notes.growth(subject, f"{block} {kind}", n, now, window)
        for (block, kind), n in card.errors.items()
    }

    def grown(wanted: str, limit: int) -> str:
        return ", ".join(f"{n} in {block}" for (block, kind), n in rises.items() if kind == wanted and n > limit)

    if where := grown("ue", 0):
        # An occurrence, because a reboot mends it, and not the end of a window.
        finding = failed(subject, "ras-uncorrected", f"{name} has had uncorrected errors: {where}; expected none")
        findings.append(replace(finding, occurrence=Occurrence(datetime.now(UTC))))
    if where := grown("ce", options.max_corrected):
        message = f"{name} has had corrected errors in {window}: {where}; the limit is {options.max_corrected}"
        findings.append(warned(subject, "ras-corrected", message))
    if card.unreserved:
        message = f"{name} has {card.unreserved} bad pages that the driver could not take out of use"
        findings.append(warned(subject, "ras-bad-pages", message))
    if known.complaints and not card.errors:
        findings.append(unknown(subject, f"{name} does not tell its error counts"))
    lasting = [finding for finding in findings if not finding.occurrence]
    known.complaints = ["RAS"] if lasting else []
    return findings if lasting else [passed(subject), *findings]

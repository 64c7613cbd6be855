"""What sysfs says about an AMD GPU."""

from nodevet.checks import failed, passed, unknown, warned
from nodevet.checks.gpu.options import Options
from nodevet.checks.gpu.roster import Known, called
from nodevet.host.amdgpu import Card
from nodevet.model import Finding


def examine(options: Options, subject: str, card: Card, known: Known, now: float) -> list[Finding]:
    name, window, findings = called(subject, known.device), options.window, []
    rises = {key: options.notes.growth(subject, " ".join(key), n, now, window) for key, n in card.errors.items()}

    def grown(wanted: str, limit: int) -> str:
        return ", ".join(f"{n} in {block}" for (block, kind), n in rises.items() if kind == wanted and n > limit)

    if where := grown("ue", 0):
        message = f"{name} has had uncorrected errors in {window}: {where}; expected none"
        findings.append(failed(subject, "ras-uncorrected", message))
    if where := grown("ce", options.max_corrected):
        message = f"{name} has had corrected errors in {window}: {where}; the limit is {options.max_corrected}"
        findings.append(warned(subject, "ras-corrected", message))
    if card.unreserved:
        message = f"{name} has {card.unreserved} bad pages that the driver could not take out of use"
        findings.append(warned(subject, "ras-bad-pages", message))
    if known.complaints and not card.errors:
        findings.append(unknown(subject, f"{name} does not tell its error counts"))
    known.complaints = ["RAS"] if findings else []
    return findings or [passed(subject)]

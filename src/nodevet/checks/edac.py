from nodevet.checks import Check, Findings, failed, passed, skipped, unknown, warned
from nodevet.config import Duration
from nodevet.host import Host
from nodevet.host.view import Folder
from nodevet.model import Finding


class Edac(Check, tag="edac"):
    """The memory controllers count no new errors. An uncorrected one fails; many corrected ones are a warning.

    Only growth counts, so errors from before its first look in this boot do not. Without an EDAC driver it is skipped.

    Codes: `memory-uncorrected`, `memory-corrected`.
    """

    max_corrected: int = 1000
    """Corrected errors that one controller may count within `window`."""
    window: Duration = Duration(86400)
    """How long an error counts. A reboot also ends that."""

    @property
    def source(self) -> str:
        return self.kind

    async def run(self, host: Host) -> Findings:
        controllers = await host.folders("/sys/devices/system/edac/mc/mc*", "ce_count", "ue_count")
        findings = [finding for each in controllers for finding in self._judge(each, host.clock())]
        return findings or skipped("no EDAC memory controller")

    def _judge(self, controller: Folder, now: float) -> list[Finding]:
        subject, name = f"memory:{controller.path.name}", f"memory controller {controller.path.name}"
        ue_count, ce_count = controller.number("ue_count"), controller.number("ce_count")
        if ue_count is None or ce_count is None:
            return [unknown(subject, f"cannot read the error counts of {name}")]
        uncorrected = self.notes.growth(subject, "uncorrected", ue_count, now, self.window, grave=True)
        corrected = self.notes.growth(subject, "corrected", ce_count, now, self.window)
        problems = []
        if uncorrected:
            message = f"{name}: uncorrected errors rose by {uncorrected} in {self.window}, expected none"
            problems.append(failed(subject, "memory-uncorrected", message))
        if corrected > self.max_corrected:
            seen = f"{name}: corrected errors rose by {corrected} in {self.window}"
            problems.append(warned(subject, "memory-corrected", f"{seen}, the limit is {self.max_corrected}"))
        return problems or [passed(subject, f"{name} is within its limits")]

from nodevet.checks import Check, failed, passed
from nodevet.config import Amount
from nodevet.host import Host, meminfo
from nodevet.model import Finding, Severity, Subject


class MemoryAvailable(Check, tag="memory_available"):
    """Memory is left for new work, counting caches that the kernel can drop.

    Codes: `memory-low`.
    """

    min: Amount = Amount.percent(2)
    """A share of all memory or a size, such as `5%` or `8GiB`."""
    severity: Severity = Severity.WARNING
    """Only a warning by default, as a job can cause it."""

    async def run(self, host: Host) -> Finding:
        total, available = await meminfo.size(host, "MemTotal"), await meminfo.size(host, "MemAvailable")
        seen = f"{available} of {total} of memory is available"
        if available < self.min.of(total):
            return failed(Subject.NODE, "memory-low", f"{seen}, needs {self.min}")
        return passed(Subject.NODE, seen)

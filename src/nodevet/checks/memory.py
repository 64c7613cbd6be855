from nodevet.checks import Check, failed, passed
from nodevet.config import Amount, Size
from nodevet.host import Host, meminfo
from nodevet.model import Finding, Subject


class Memory(Check, tag="memory"):
    """The node has all its memory. More than `size` passes.

    Codes: `memory-size`.
    """

    size: Size
    """What is installed, such as `512GiB`. Modules are sized in `GiB`; `GB` is 7% less."""
    tolerance: Amount = Amount.percent(5)
    """How much less will do: firmware and the kernel keep a few percent. Set it below one module's size."""

    async def run(self, host: Host) -> Finding:
        total = await meminfo.size(host, "MemTotal")
        if total < self.size - self.tolerance.of(self.size):
            return failed(Subject.NODE, "memory-size", f"the node has {total} of memory, expected {self.size}")
        return passed(Subject.NODE, f"{total} of memory")

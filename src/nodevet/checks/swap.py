from typing import Self

from nodevet.checks import Check, Findings, failed, passed, warned
from nodevet.config import Amount, OptionError, Size
from nodevet.host import Host, meminfo
from nodevet.model import Subject


class SwapSize(Size):
    @classmethod
    def parse(cls, value: object) -> Self:
        return super().parse(0 if str(value).lower() == "none" else value)


class Swap(Check, tag="swap"):
    """The node has the swap space that it should, or none.

    Codes: `swap-size`, `swap-low`.
    """

    size: SwapSize | None = None
    """All swap space together, such as `8GiB`, or `none`."""
    tolerance: Amount = Amount.percent(5)
    """How much more or less will do."""
    min_free: Amount | None = None
    """Warns when less is free, such as `10%` or `1GiB`."""

    def __post_init__(self) -> None:
        if self.size is None and self.min_free is None:
            raise OptionError("size", "this key or min_free is required")

    async def run(self, host: Host) -> Findings:
        total, free = await meminfo.size(host, "SwapTotal"), await meminfo.size(host, "SwapFree")
        seen = f"the node has {total} of swap" if total else "the node has no swap"
        problems = []
        if self.size is not None and abs(total - self.size) > self.tolerance.of(self.size):
            problems.append(failed(Subject.NODE, "swap-size", f"{seen}, expected {self.size or 'none'}"))
        if self.min_free and free < self.min_free.of(total) and (total or not problems):  # no swap is one fault
            message = f"{free} of {total} of swap is free, needs {self.min_free}"
            problems.append(warned(Subject.NODE, "swap-low", message))
        return problems or passed(Subject.NODE, seen)

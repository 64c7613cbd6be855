"""The base of the kinds that load the hardware."""

from typing import ClassVar

from msgspec.structs import replace

from nodevet.checks.base import Check
from nodevet.config import Duration
from nodevet.host import Host
from nodevet.model import DEEP, Finding, Measurement, Outcome

NOT_LOADED = "not-loaded"


class ActiveTest(Check):
    """A kind that loads the hardware. It is always `deep`, and reads `host.workload` for how much to do.

    The idle agent loads each default kind, so its module holds little more than its options.
    """

    groups: tuple[str, ...] = (DEEP,)
    fail_after: int = 1
    recover_after: int = 1
    timeout: Duration = Duration(600)

    loads_gpus: ClassVar[bool] = False
    only_given_gpus: ClassVar[bool] = False  # it loads nothing but the GPUs of `find_gpus`, so jobs may use the others

    async def planned_seconds(self, host: Host) -> float:
        """About how long a run takes here. It loads nothing. 0 promises that a run would only say why it can't test."""
        raise NotImplementedError


def measured(finding: Finding, *measurements: Measurement) -> Finding:
    """Adds measurements to a finding."""
    return replace(finding, measurements=(*finding.measurements, *measurements))


def passed_unloaded(subject: str, message: str) -> Finding:
    """A pass that loaded nothing. It clears what the same test found before, but the subject is listed as untested."""
    return Finding(subject, Outcome.PASS, NOT_LOADED, message)

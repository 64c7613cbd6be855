"""Decides how closely the host's speeds may be compared, from what else could have slowed them."""

from collections.abc import Iterable
from typing import NamedTuple

from nodevet.host import Host, cores
from nodevet.host.load_runner import WorkerResult, describe_software
from nodevet.model import Better, Measurement

# Somebody else on a core's second thread, or on the same memory channels, takes up to half.
SHARED_TOLERANCE = 0.6


class Conditions(NamedTuple):
    """The conditions under which processors and memory are measured."""

    setup: str
    is_shared: bool  # with other guests, or with other programs
    is_laptop: bool

    def during(self, results: Iterable[WorkerResult]) -> "Conditions":
        return self._replace(is_shared=self.is_shared or any(result.crowded for result in results))

    def measure(self, name: str, value: float, unit: str, setup: str, tolerance: float) -> Measurement:
        """A speed. The `tolerance` is for a server that runs nothing else."""
        better = None if self.is_laptop else Better.HIGHER
        tolerance = SHARED_TOLERANCE if self.is_shared else tolerance
        return Measurement(name, round(value, 2), unit, better, f"{setup}, {self.setup}", tolerance)


async def find_conditions(host: Host) -> Conditions:
    setup = ", ".join(filter(None, (describe_software(), await cores.read_model(host))))
    return Conditions(setup, await cores.is_virtual_machine(host), await cores.has_battery(host))

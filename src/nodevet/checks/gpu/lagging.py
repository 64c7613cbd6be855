"""Notices, under a job's own load, the GPU that stays hotter or slower than its busy siblings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from nodevet.checks import warned
from nodevet.checks.gpu.known import gpu_name
from nodevet.checks.gpu.survey import GpuSurvey
from nodevet.config import Duration
from nodevet.model import Finding, Occurrence, Remedy
from nodevet.policy.comparison import FEWEST

HOTTER_BY = 20  # degrees; the back row of an air-cooled board is 10 to 15 above the front row
SLOWER_BY = 0.12  # of the clock; under one power limit, good chips differ by half of that
BUSY = 50  # percent of utilization
ALIKE = 10  # points of utilization
# Waiting in a collective counts as utilization too, so only the power tells which GPU has more to do. A hot chip
# leaks some more.
MORE_WORK = {"gpu-hot": 1.15, "gpu-slow": 1.05}
FEWEST_POLLS = 3
LASTS = 30 * 86400.0  # seconds with no repeat, if the node is never idle


class GpuLoad(NamedTuple):
    """One busy GPU in one poll."""

    model: tuple[object, ...]  # with the limits that are set for it
    utilization: int
    temperature: int | None
    clock: int | None
    power: int | None


class _Streak(NamedTuple):
    since: float
    latest: float
    polls: int


@dataclass
class LagWatch:
    """Follows each GPU that stands out, from poll to poll."""

    streaks: dict[tuple[str, str], _Streak] = field(default_factory=dict)  # by subject and code

    def judge(self, survey: GpuSurvey, now: float) -> Iterator[Finding]:
        loads, span = _read_loads(survey), survey.options.lags_for
        for subject, own in loads.items():
            for code, what in _compare(own, _find_siblings(subject, loads)).items():
                old = self.streaks.pop((subject, code), _Streak(now, now, 0))
                if what and now - old.since >= span and old.polls + 1 >= FEWEST_POLLS:
                    yield _finding(survey, subject, code, f"{what}, for {Duration(span)} of a job")
                elif what:
                    self.streaks[subject, code] = _Streak(old.since, now, old.polls + 1)
        # A short pause in the work, as for a checkpoint, proves nothing either way.
        patience = max(span / 3, survey.options.every * 1.5)
        self.streaks = {key: each for key, each in self.streaks.items() if now - each.latest <= patience}


def _read_loads(survey: GpuSurvey) -> dict[str, GpuLoad]:
    """The GPUs that work hard. One that is partitioned has several loads, and is left out."""
    loads = {}
    for subject, gpu in survey.nvidia.items():
        if gpu.utilization is not None and not gpu.mig:
            model = gpu.product, gpu.power_limit, gpu.clock
            loads[subject] = GpuLoad(model, gpu.utilization, gpu.temperature, gpu.sm_clock, gpu.power)
    for subject, card in survey.amd.items():
        if card.utilization is not None and len(card.indices) == 1:
            kind = card.id, card.power_limit, card.performance_level
            loads[subject] = GpuLoad(kind, card.utilization, card.temperature, card.sm_clock, card.power)
    return {subject: load for subject, load in loads.items() if BUSY <= load.utilization <= 100}


def _find_siblings(subject: str, loads: Mapping[str, GpuLoad]) -> list[GpuLoad]:
    own = loads[subject]
    others = (each for name, each in loads.items() if name != subject and each.model == own.model)
    return [each for each in others if abs(each.utilization - own.utilization) <= ALIKE]


def _compare(own: GpuLoad, siblings: Sequence[GpuLoad]) -> dict[str, str]:
    """By code, how the GPU stands out, or "" if it doesn't. A code that can't be judged is left out."""

    def usual(values: Sequence[int | None]) -> float:
        known = [value for value in values if value]
        return median(known) if len(known) + 1 >= FEWEST else 0

    answers = {}
    if own.temperature and (degrees := usual([each.temperature for each in siblings])):
        hot = own.temperature - degrees >= HOTTER_BY
        answers["gpu-hot"] = f"ran at {own.temperature} C, against {degrees:.0f} C on its busy siblings" * hot
    if own.clock and (clock := usual([each.clock for each in siblings])):
        slow = own.clock <= clock * (1 - SLOWER_BY)
        answers["gpu-slow"] = f"ran at {own.clock} MHz, against {clock:.0f} MHz on its busy siblings" * slow
    power = usual([each.power for each in siblings])
    return {
        code: "" if power and (own.power or 0) > power * MORE_WORK[code] else what for code, what in answers.items()
    }


def _finding(survey: GpuSurvey, subject: str, code: str, what: str) -> Finding:
    device = survey.known_gpus.by_subject[subject].device
    finding = warned(subject, code, f"{gpu_name(subject, device)} {what}", Remedy.INVESTIGATE)
    # An occurrence, as the end of the job mends nothing. The policy has the GPU tested.
    return replace(finding, device=device, occurrence=Occurrence(datetime.now(UTC), lasts=LASTS, survives_reboot=True))

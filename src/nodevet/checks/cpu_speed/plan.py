"""Plans the load on the cores, and turns what their workers say into few enough findings."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nodevet.checks.active.base import measured
from nodevet.checks.active.conditions import Conditions, find_conditions
from nodevet.checks.base import failed, passed, skipped, unknown
from nodevet.checks.notes import Notes
from nodevet.host import Host, cores
from nodevet.host.cores import Core
from nodevet.host.limits import read_limits
from nodevet.host.load_runner import WorkerResult, run_load
from nodevet.model import Finding

SECONDS, BRIEF_SECONDS = 1.0, 0.4
TOLERANCE = 0.25  # one core may reach a higher clock than the next, and Python's speed varies with its addresses
SAMPLE = 8  # cores of each design that are always reported, for the others to be compared with
SLOWEST = 4  # cores of each design that are reported besides, if they lag
MOST_LAGGING, MOST_REPORTED = 16, 64
_LAGGING = 0.8  # of the median
_WORKER_BYTES = 8 << 20
_SHORTEST_WAVE = 0.05  # seconds
_START, _START_PER_WORKER = 0.1, 0.002  # seconds

Speeds = Mapping[str, float]


class CpuPlan(NamedTuple):
    waves: list[list[Core]]  # the cores of each are loaded at the same time
    wave_seconds: float
    conditions: Conditions
    notes: Notes

    @property
    def seconds(self) -> float:
        return sum(self.wave_seconds + _START_PER_WORKER * len(wave) for wave in self.waves) + _START * bool(self.waves)

    async def run(self, host: Host) -> list[Finding]:
        if not self.waves:
            return [skipped("too little memory is free to start a worker")]
        by_cpu = {core.cpu: core for wave in self.waves for core in wave}
        waves = [[core.cpu for core in wave] for wave in self.waves]
        results = await run_load(host, "cpu", waves, self.wave_seconds, by_cpu, self.seconds)
        return self.judge({by_cpu[cpu]: result for cpu, result in sorted(results.items())})

    def judge(self, results: Mapping[Core, WorkerResult]) -> list[Finding]:
        """A finding for each bad core, for some of the others, and for each socket."""
        problems = {core: problem for core, result in results.items() if (problem := _find_problem(core, result))}
        well = {core: result.speeds for core, result in results.items() if core not in problems}
        setups, conditions = self._describe(results), self.conditions.during(results.values())

        def report(subject: str, message: str, speeds: Speeds, setup: str) -> Finding:
            numbers = (conditions.measure(name, value, "rounds/s", setup, TOLERANCE) for name, value in speeds.items())
            return measured(passed(subject, message), *numbers)

        findings, tested = list(problems.values()), Counter(core.socket for core in results)
        for core in self._choose(setups, well):
            findings.append(report(f"cpu:{core.cpu}", f"CPU {core.cpu} gives right answers", well[core], setups[core]))
        for socket in sorted({core.socket for core in well}):
            own = [core for core in well if core.socket == socket]
            usual = statistics.mode(setups[core] for core in own)
            medians = _find_medians([well[core] for core in own if setups[core] == usual])
            findings.append(
                report(
                    f"socket:{socket}",
                    f"socket {socket}: right answers from {len(own)} of {tested[socket]} cores",
                    medians,
                    usual,
                )
            )
        return findings

    def _describe(self, tested: Collection[Core]) -> dict[Core, str]:
        """What two cores must share to be compared. A socket's clock falls as more of its cores work."""
        loaded, turns = Counter(core.socket for core in tested), f" in {len(self.waves)} turns" * (len(self.waves) > 1)
        return {core: f"{core.design}, {loaded[core.socket]} cores a socket{turns}".lstrip(", ") for core in tested}

    def _choose(self, setups: Mapping[Core, str], well: Mapping[Core, Speeds]) -> list[Core]:
        """The cores whose speeds are reported. One that has lagged stays among them, to show that it has recovered."""
        designs = defaultdict(list)
        for core, setup in setups.items():
            designs[setup].append(core)
        sample = [group[step * len(group) // SAMPLE].cpu for group in designs.values() for step in range(SAMPLE)]
        lagging = [core.cpu for group in designs.values() for core in _find_lagging(group, well)]
        if lagged := list(dict.fromkeys([*lagging, *self.notes.data.get("lagged", [])]))[:MOST_LAGGING]:
            self.notes.data["lagged"] = lagged
        chosen = list(dict.fromkeys([*lagged, *sample]))[:MOST_REPORTED]
        return [core for core in well if core.cpu in chosen]


async def make_plan(host: Host, notes: Notes) -> CpuPlan:
    found, conditions, limits = await cores.list_cores(host), await find_conditions(host), read_limits()
    if (affordable := limits.memory / 2 // _WORKER_BYTES) < 1:
        return CpuPlan([], 0, conditions, notes)
    # In powers of two, so that a little more or less free memory gives the same setup.
    at_once = len(found) if affordable >= len(found) else 2 ** int(math.log2(affordable))
    count = math.ceil(len(found) / max(int(min(at_once, limits.cpus)), 1))
    seconds = (BRIEF_SECONDS if host.workload.brief else SECONDS) + host.workload.sustain
    waves = [found[first::count] for first in range(count)]
    return CpuPlan(waves, max(seconds / count, _SHORTEST_WAVE), conditions, notes)


def _find_problem(core: Core, result: WorkerResult) -> Finding | None:
    subject, name = f"cpu:{core.cpu}", f"CPU {core.cpu} in socket {core.socket}"
    if result.wrong:
        return failed(subject, "wrong-answer", f"{name} gave a wrong answer: {result.wrong}")
    if result.hung:
        return failed(subject, "hung", f"{name} did not finish its work")
    return unknown(subject, f"{name} was not tested: {result.error}") if result.error else None


def _find_medians(group: Sequence[Speeds]) -> dict[str, float]:
    names = dict.fromkeys(name for speeds in group for name in speeds)
    return {name: statistics.median(speeds[name] for speeds in group if name in speeds) for name in names}


def _find_lagging(group: Sequence[Core], well: Mapping[Core, Speeds]) -> list[Core]:
    timed = {core: well[core] for core in group if well.get(core)}
    medians = _find_medians(list(timed.values()))
    shares = {core: min(value / medians[name] for name, value in speeds.items()) for core, speeds in timed.items()}
    return [core for core in sorted(shares, key=lambda core: shares[core])[:SLOWEST] if shares[core] < _LAGGING]

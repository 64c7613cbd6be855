"""One run of the PyTorch test: chooses the devices, plans the work and runs it."""

import asyncio
import contextlib
import os
import statistics
from collections.abc import Sequence
from itertools import permutations
from typing import Self

from msgspec.structs import replace

from nodevet.checks.active.base import measured
from nodevet.checks.active.gpus import TargetGpu, find_gpus
from nodevet.checks.base import skipped, unknown
from nodevet.checks.pytorch.interpreter import NOT_FOUND, Interpreter, find_interpreter
from nodevet.checks.pytorch.options import PyTorchOptions, PyTorchPart
from nodevet.checks.pytorch.results import ProbeResults, TestedDevice
from nodevet.checks.pytorch.sensors import GpuSensors
from nodevet.checks.pytorch.steps import ProbePlan, ProbeTarget, run_probe
from nodevet.checks.pytorch.wiring import GpuRoute, GpuWiring, read_wiring
from nodevet.host import Host, Unreadable
from nodevet.model import Finding, Outcome, Subject

CPU_TOLERANCE = 0.6  # a CPU shares its core and its caches with whatever else runs
COPY_SECONDS, BRIEF_COPY_SECONDS, BRIEF_GEMM_SECONDS = 0.1, 0.03, 1.0
# Estimates, in seconds: to import PyTorch and open the devices; to fill and verify buffers; for one pair's copy.
START, BUFFERS, PAIR, ALL_REDUCE = 6.0, 0.15, 0.08, 5.0
_BRIEF = (PyTorchPart.HOST_COPY, PyTorchPart.MEMORY, PyTorchPart.KNOWN_ANSWER, PyTorchPart.GEMM)


class PyTorchSession:
    def __init__(self, options: PyTorchOptions, host: Host) -> None:
        self._options = options
        self._host = host
        self._interpreter: Interpreter | None = None
        self._gpus: list[TargetGpu] = []
        self._untested: list[Finding] = []
        brief = host.workload.brief
        self._parts = [part for part in options.run_only or PyTorchPart if not brief or part in _BRIEF]
        self._copy_seconds = BRIEF_COPY_SECONDS if brief else COPY_SECONDS
        gemm_for = min(options.gemm_for, BRIEF_GEMM_SECONDS) if brief else options.gemm_for
        self._gemm_seconds = gemm_for + host.workload.sustain

    @classmethod
    async def prepare(cls, options: PyTorchOptions, host: Host) -> Self:
        """Finds the interpreter and the devices. It loads nothing."""
        session = cls(options, host)
        await (session._prepare_cpus() if options.cpus else session._prepare_gpus())
        return session

    async def _prepare_cpus(self) -> None:
        if self._host.workload.gpus is not None:
            self._untested.append(skipped("it is set to test CPUs, and this run is for some GPUs"))
        elif interpreter := await find_interpreter(self._options, self._host):
            self._interpreter = interpreter
        else:
            self._untested.append(unknown(Subject.NODE, NOT_FOUND))

    async def _prepare_gpus(self) -> None:
        if not (gpus := await find_gpus(self._host)):
            self._untested.append(skipped("there is no GPU"))
            return
        try:
            interpreter = await find_interpreter(self._options, self._host)
        except Unreadable as error:
            self._untested += [replace(unknown(gpu.subject, str(error)), device=gpu.device) for gpu in gpus]
            return
        for gpu in gpus:
            if why := _find_reason_to_skip(gpu, gpus, interpreter):
                self._untested.append(replace(skipped(why, gpu.subject), device=gpu.device))
            else:
                self._gpus.append(gpu)
        self._interpreter = interpreter if self._gpus else None

    def planned_seconds(self) -> float:
        """It counts the GPUs that are busy too, since their jobs end before the test begins."""
        count = self._options.cpus or len(self._gpus)
        if not (self._interpreter and (parts := self._find_parts(count))):
            return 0
        seconds = {
            PyTorchPart.HOST_COPY: count * (2 * self._copy_seconds + BUFFERS),
            PyTorchPart.MEMORY: self._copy_seconds + BUFFERS,
            PyTorchPart.KNOWN_ANSWER: 0.7,  # most of it loads the BLAS library
            PyTorchPart.GEMM: self._gemm_seconds + BUFFERS,
            PyTorchPart.PEER_COPY: count * (count - 1) * PAIR + count * 0.5,
            PyTorchPart.ALL_REDUCE: ALL_REDUCE,
        }
        return START * (1 if set(parts) <= set(_BRIEF) else 2) + sum(seconds[part] for part in parts)

    def _find_parts(self, devices: int) -> list[PyTorchPart]:
        return [part for part in dict.fromkeys(self._parts) if devices > 1 or part in _BRIEF]

    async def run(self) -> list[Finding]:
        if not self._interpreter:
            return self._untested
        obstacles = {gpu.subject: why for gpu in self._gpus if (why := _find_obstacle(gpu))}
        untested = [
            *self._untested,
            *(
                replace(unknown(g.subject, obstacles[g.subject]), device=g.device)
                for g in self._gpus
                if g.subject in obstacles
            ),
        ]
        if not (gpus := [gpu for gpu in self._gpus if gpu.subject not in obstacles]) and not self._options.cpus:
            return untested
        if not self._find_parts(self._options.cpus or len(gpus)):
            return [*untested, skipped("the parts in `run_only` need two devices, and a preflight leaves them out")]
        tested = await (self._test_gpus(self._interpreter, gpus) if gpus else self._test_cpus(self._interpreter))
        # That some of the GPUs work together must not clear a fault of all of them together.
        if obstacles or self._host.workload.gpus is not None:
            tested = [each for each in tested if each.subject != Subject.NODE or each.outcome is not Outcome.PASS]
        return [*tested, *untested]

    def _plan(self, targets: Sequence[ProbeTarget], selector: str) -> ProbePlan:
        return ProbePlan(
            targets=targets,
            selector=selector,
            parts=self._find_parts(len(targets)),
            copy_seconds=self._copy_seconds,
            gemm_seconds=float(self._gemm_seconds),
            hang_after=float(self._options.hang_after),
        )

    def _label_gemm(self, finding: Finding) -> Finding:
        """A GPU slows down as it heats up, so rates compare only after like times."""
        label = ", burn-in" if self._host.workload.sustain else f", for {self._gemm_seconds:g}s"
        labelled = (
            replace(each, setup=each.setup + label) if each.name == "gemm" else each for each in finding.measurements
        )
        return replace(finding, measurements=tuple(labelled))

    async def _test_cpus(self, interpreter: Interpreter) -> list[Finding]:
        usable = sorted(os.sched_getaffinity(0))
        targets = [ProbeTarget(f"cpu:{n}", (usable[n % len(usable)],)) for n in range(self._options.cpus)]
        devices = {each.subject: TestedDevice(tolerance=CPU_TOLERANCE) for each in targets}
        routes = dict.fromkeys(permutations(devices, 2), GpuRoute((0, 0), "memory", tolerance=CPU_TOLERANCE))
        run = await run_probe(self._host, interpreter, self._plan(targets, ""))
        return [
            self._label_gemm(each) for each in ProbeResults(run, devices, routes, self._options.hang_after).findings()
        ]

    async def _test_gpus(self, interpreter: Interpreter, gpus: Sequence[TargetGpu]) -> list[Finding]:
        selector = "ROCR_VISIBLE_DEVICES" if gpus[0].amd else "CUDA_VISIBLE_DEVICES"
        async with contextlib.aclosing(GpuSensors(self._host, gpus[0].amd)) as sensors:
            wiring = await read_wiring(self._host, gpus, await sensors.poll_nvml())
            usual = statistics.mode(gpu.device.product for gpu in gpus)  # a card for the display would slow them all
            targets = [_describe_target(gpu, wiring, usual) for gpu in gpus]
            recording = asyncio.create_task(sensors.record(min(self._gemm_seconds / 10, 2.0)))
            try:
                run = await run_probe(self._host, interpreter, self._plan(targets, selector))
            finally:
                recording.cancel()
                await asyncio.wait([recording])
        devices = {gpu.subject: TestedDevice(gpu.device, gpu.setup, wiring.uplinks[gpu.subject]) for gpu in gpus}
        addresses = {gpu.subject: gpu.address for gpu in gpus}
        under_load = {
            step.subject: sensors.summarize(addresses[step.subject], *step.period) for step in run.steps if step.digest
        }
        findings = ProbeResults(run, devices, wiring.routes, self._options.hang_after).findings()
        return [measured(self._label_gemm(each), *under_load.get(each.subject, ())) for each in findings]


def _find_reason_to_skip(gpu: TargetGpu, gpus: Sequence[TargetGpu], interpreter: Interpreter | None) -> str | None:
    if not interpreter:
        return NOT_FOUND
    platform = interpreter.torch.platform or ("rocm" if all(each.amd for each in gpus) else "cuda")
    if platform != ("rocm" if gpu.amd else "cuda"):
        built_for = {"cpu": "CPUs only", "cuda": "CUDA", "rocm": "ROCm"}.get(platform, platform)
        needed = "ROCm" if gpu.amd else "CUDA"
        return f"the PyTorch of {interpreter.path} is built for {built_for}; set `python` to one that has {needed}"
    if gpu.partitioned:
        how = "it is split into partitions" if gpu.amd else "MIG is on"
        return f"{how}, and the test needs a whole GPU"
    return None


def _find_obstacle(gpu: TargetGpu) -> str | None:
    has_name = gpu.device.uuid or (gpu.amd and gpu.device.index is not None)
    if not (gpu.answers and has_name):
        return f"{gpu.subject} was not tested: its driver does not offer it"
    if gpu.pids:
        return f"{gpu.subject} was not tested: it is in use by process {gpu.pids[0]}"
    return None


def _describe_target(gpu: TargetGpu, wiring: GpuWiring, usual_model: str) -> ProbeTarget:
    # CUDA does not count GPUs as NVML does. ROCm counts as we do, which serves for the cards that have no UUID.
    uuid, cpus = wiring.uuids[gpu.subject], wiring.cpus.get(gpu.subject, ())
    return ProbeTarget(gpu.subject, cpus, uuid or str(gpu.device.index), uuid, gpu.device.product == usual_model)

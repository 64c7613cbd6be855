"""Turns the output of nccl-tests into findings. All GPUs share a collective's result, so a failure is the node's."""

import math
import re
import socket

from nodevet.checks.active.base import measured
from nodevet.checks.base import failed, passed, skipped, unknown
from nodevet.checks.nccl_tests.check import NcclTests
from nodevet.checks.nccl_tests.output import NcclOutput, Rank
from nodevet.checks.vendor.base import HUNG
from nodevet.checks.vendor.cuda_errors import NCCL_BUG, find_hardware_remedy
from nodevet.checks.vendor.design import join_setup
from nodevet.checks.vendor.plan import VendorPlan
from nodevet.checks.vendor.running import ProgramRun
from nodevet.config import Size
from nodevet.model import PCI_ADDRESS, Better, Finding, Measurement, Subject

_TOO_FEW = re.compile(r"(\d{1,9}) requested but only (\d{1,9})|invalid device ordinal")


class CollectiveJudge:
    """Judges one run."""

    def __init__(self, check: NcclTests, plan: VendorPlan, run: ProgramRun, output: NcclOutput) -> None:
        self._check = check
        self._plan = plan
        self._run = run
        self._output = output
        self._ranks = len({rank.number for rank in output.ranks}) or output.gpus_asked

    def judge(self) -> list[Finding]:
        if failures := self._find_failures():
            return failures
        output, name = self._output, self._plan.name
        size = max((row.size for row in output.rows), default=0)
        rates = [rate for row in output.rows if row.size == size for rate in row.bandwidths if 0 <= rate < math.inf]
        has_ended = self._run.is_clean or (output.missed_own_floor and self._run.done.status in (1, 7))
        if not (has_ended and rates and output.has_average and output.out_of_bounds is not None):
            return [self._run.judge_unfinished(self._find_reason())]
        if self._ranks == 1 or not (self._ranks or max(rates)):
            return [unknown(Subject.NODE, f"{name} ran on one GPU, which tests no link; give -g in `arguments`")]
        if not max(rates):
            return [unknown(Subject.NODE, f"{name} measured 0 GB/s at {Size(size)}; give a larger size with -e")]
        return self._judge_speed(max(rates), Size(size))

    def _find_failures(self) -> list[Finding]:
        """What counts however the run ended."""
        output, name, found = self._output, self._plan.name, []
        if wrong := sum(row.wrong for row in output.rows) or output.out_of_bounds:
            message = f"{name} gave wrong values"
            if sizes := [row.size for row in output.rows if row.wrong]:
                message = f"{name} gave {wrong} wrong values, first at {Size(sizes[0])}"
            found.append(failed(Subject.NODE, "wrong-answer", message))
        for error in output.errors:
            if remedy := find_hardware_remedy(NCCL_BUG.sub("", error)):
                return [*found, failed(Subject.NODE, "cuda-error", f"{name}: {error}", remedy)]
        if timeout := next((error for error in output.errors if error.startswith("Test timeout")), ""):
            found.append(failed(Subject.NODE, HUNG, f"{name} hangs in a collective: {timeout}"))
        return found or self._judge_count()

    def _judge_count(self) -> list[Finding]:
        too_few = next(filter(None, map(_TOO_FEW.search, self._output.errors)), None)
        if not too_few or self._run.is_clean:
            return []
        plan, asked = self._plan, int(too_few[1] or self._output.gpus_asked)
        message = f"{plan.name} found {f'{too_few[2]} GPUs' if too_few[2] else 'too few GPUs'}"
        message += f", expected {asked}" if asked else ""
        if plan.is_partial and not 0 < asked <= len(plan.gpus):
            return [unknown(Subject.NODE, f"{message}; only some may be loaded now, so leave -g out of `arguments`")]
        return [failed(Subject.NODE, "gpu-count", message)]

    def _find_reason(self) -> str:
        """Why the program gave up, if it said so. A warning of NCCL alone is often harmless."""
        own = [error for error in self._output.errors if not error.startswith("NCCL WARN")]
        warnings = [error for error in self._output.errors if error.startswith("NCCL WARN")]
        return "; ".join([*own[:1], *warnings[-1:]]) if own else ""

    def _judge_speed(self, rate: float, size: Size) -> list[Finding]:
        plan, floor, gpus = self._plan, self._check.min_bandwidth, self._name_gpus()
        message = f"{plan.name} has a bus bandwidth of {rate:g} GB/s at {size}"
        # A floor is set for the whole node, and says nothing of a part of it.
        if floor and rate < floor and not plan.is_partial:
            findings = [failed(Subject.NODE, "nccl-slow", f"{message}, expected {floor:g}")]
        elif self._output.missed_own_floor and not plan.is_partial:
            findings = [failed(Subject.NODE, "nccl-slow", f"{message}, and its average misses NCCL_TESTS_MIN_BW")]
        elif any(row.is_checked for row in self._output.rows):
            findings = plan.skip_unnamed([passed(subject, message) for subject in (Subject.NODE, *gpus)])
        else:
            message += "; its values are unchecked, because of -c 0"
            findings = plan.skip_unnamed([passed(Subject.NODE, message), *(skipped(message, gpu) for gpu in gpus)])
        return [measured(findings[0], self._measure(rate, size)), *findings[1:]]

    def _name_gpus(self) -> list[str]:
        """The subjects of this node's GPUs that took part."""
        ranks, plan = self._output.ranks, self._plan
        if not ranks:
            return [gpu.subject for gpu in plan.gpus] if self._ranks == len(plan.gpus) else []
        if len({rank.host for rank in ranks}) > 1:
            ranks = [rank for rank in ranks if rank.host == socket.gethostname().partition(".")[0]]
        return list(dict.fromkeys(map(self._name_gpu, ranks)))

    def _name_gpu(self, rank: Rank) -> str:
        if PCI_ADDRESS.fullmatch(rank.address.lower()):
            return Subject.gpu(rank.address)
        gpus, bus = self._plan.gpus, f":{rank.address.lower().removeprefix('0x')}:"
        on_bus = [gpu for gpu in gpus if bus in gpu.subject]
        if len(on_bus) > 1:  # in several PCI domains, so the order that we gave CUDA decides
            on_bus = [gpu for gpu in gpus[rank.device : rank.device + 1] if gpu in on_bus]
        return on_bus[0].subject if on_bus else f"gpu:cuda-{rank.device}"

    def _measure(self, rate: float, size: Size) -> Measurement:
        check, plan, output = self._check, self._plan, self._output
        setup = join_setup(
            plan.name,
            str(size),
            f"{self._ranks} {output.ranks[0].product if output.ranks else 'ranks'}",
            output.library and f"NCCL {output.library}",
            plan.gpus[0].setup if plan.gpus else "",
            check.arguments.digest,
            plan.selection,
        )
        return Measurement("bus_bandwidth", rate, "GB/s", Better.HIGHER, setup)

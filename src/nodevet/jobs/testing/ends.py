"""This node's end of each link that can be tested in pairs."""

import asyncio
from typing import Protocol

from nodevet.checks.active.gpus import TargetGpu
from nodevet.checks.perftest import ends as perftest
from nodevet.checks.perftest.check import SECONDS_PER_PORT
from nodevet.checks.perftest.ports import TargetPort
from nodevet.checks.pytorch.interpreter import Interpreter
from nodevet.checks.pytorch.options import PyTorchOptions
from nodevet.checks.pytorch.pair_process import CPU_BYTES, GPU_BYTES, EndResult, PairProcess
from nodevet.host import Host, Unreadable
from nodevet.jobs.testing.orders import Meeting, PairLink
from nodevet.jobs.testing.planning import CPU_ROUND, GPU_ROUND
from nodevet.model import Outcome, Subject
from nodevet.policy.outliers import TOLERANCE
from nodevet.policy.pairing_trials import PairOutcome

ALL_REDUCE, RDMA_WRITE = "pair_all_reduce", "pair_rdma_write"
CPU_TOLERANCE = 0.35  # gloo's speed over TCP follows whatever else the CPUs do
BRIEF_DEADLINE = 30.0  # seconds for a pair in a preflight


class LinkEnd(Protocol):
    """Its methods raise `Unreadable` if the test itself has broken."""

    link: PairLink

    async def prepare(self) -> int:
        """Gets ready for one trial, and returns the TCP port at which this node can be met."""

    async def meet(self, group: Meeting, position: int) -> EndResult: ...

    async def close(self) -> None: ...


class AllReduceEnd:
    """An all-reduce through the site's PyTorch, over the job's GPUs or else on CPUs."""

    def __init__(self, link: PairLink, process: PairProcess, gpus: int, deadline: float) -> None:
        self.link = link
        self.gpus = gpus
        self._process = process
        self._deadline = deadline

    @classmethod
    async def start(
        cls, name: str, check: PyTorchOptions, interpreter: Interpreter, own: list[TargetGpu], model: str, brief: bool
    ) -> "AllReduceEnd":
        process = PairProcess(interpreter)
        try:
            found = await process.count_gpus()
        except BaseException:
            await process.close()
            raise
        gpus = 0 if check.cpus else found
        how = f"nccl on {gpus} GPUs, {GPU_BYTES >> 20} MiB" if gpus else f"gloo on CPUs, {CPU_BYTES >> 20} MiB"
        link = PairLink(
            check=name,
            subject=Subject.NODE,
            name=ALL_REDUCE,
            unit="GB/s",
            model=", ".join(sorted({gpu.device.product for gpu in own})) if gpus else model,
            setup=f"{how}, PyTorch {interpreter.torch.version}",
            tolerance=TOLERANCE if gpus else CPU_TOLERANCE,
            round_seconds=GPU_ROUND if gpus else CPU_ROUND,
        )
        return cls(link, process, gpus, min(check.hang_after, BRIEF_DEADLINE) if brief else float(check.hang_after))

    async def prepare(self) -> int:
        return await self._process.prepare(self.gpus, max(self._deadline, BRIEF_DEADLINE))

    async def meet(self, group: Meeting, position: int) -> EndResult:
        addresses, count = (group.hosts[0], group.nodes[0]), len(group.nodes)
        seconds = self._deadline * (1 if count == 2 else 2 + count // 256)
        try:
            return await self._process.meet(addresses, group.ports[0], position, count, seconds)
        except Unreadable:
            await self._process.stop_ranks()  # so that the others need not wait for their deadline
            raise

    async def close(self) -> None:
        await self._process.close()


class RdmaEnd:
    """`ib_write_bw` on one port. Both nodes write at once, since a port may be slow in only one direction."""

    def __init__(self, name: str, host: Host, port: TargetPort) -> None:
        self.link = PairLink(
            check=name,
            subject=port.subject,
            name=RDMA_WRITE,
            unit="Gb/s",
            model=port.device.product,
            setup=port.setup,
            tolerance=TOLERANCE,
            round_seconds=SECONDS_PER_PORT,
        )
        self._host = host
        self._port = port

    async def prepare(self) -> int:
        return perftest.find_free_tcp_port()

    async def meet(self, group: Meeting, position: int) -> EndResult:
        host, port, other = self._host, self._port, 1 - position
        problem, findings = await asyncio.gather(
            perftest.run_server(host, port, group.ports[position]),
            perftest.run_client(host, port, group.hosts[other], group.ports[other]),
        )
        finding = findings[0]
        if finding.outcome is Outcome.FAIL:
            outcome = PairOutcome.HUNG if finding.code == "hung" else PairOutcome.UNCONNECTED
            return EndResult(outcome, detail=finding.message)
        if not finding.measurements:
            raise Unreadable("; ".join(dict.fromkeys(each.message for each in (finding, problem) if each)))
        return EndResult(PairOutcome.MEASURED, finding.measurements[0].value)

    async def close(self) -> None:
        pass

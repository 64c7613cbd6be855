"""Runs the probe, and reads the steps that it reports."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from nodevet.checks.pytorch.interpreter import Interpreter
from nodevet.host import Host
from nodevet.host.commands import DeadlineMissed
from nodevet.model import one_line

MAX_OUTPUT = 4 << 20
_MARK = "nodevet-step "
_MODULES = ("coordinator", "worker", "devices", "parts")
_ENV = {
    "OMP_NUM_THREADS": "1",
    # Equal inputs must give equal bits, in every process.
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "MKL_CBWR": "AUTO",
    "PYTORCH_TUNABLEOP_ENABLED": "0",
    "CUDA_LAUNCH_BLOCKING": "0",
    "CUDA_CACHE_DISABLE": "1",  # or the driver writes into the home folder
    # The all-reduce stays inside the node, whatever the site has set up for its network.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",  # or NCCL refuses to start on an NVLink rack, unless a job's IMEX channel is there
}


class ProbeTarget(Struct, frozen=True):
    """A device, as the probe needs it."""

    subject: str
    cpus: tuple[int, ...] = ()  # to bind its worker to
    name: str = ""  # in the plan's `selector`
    uuid: str = ""
    together: bool = True  # it takes part in the copies between devices, and in the all-reduce


class ProbePlan(Struct, frozen=True, kw_only=True):
    targets: Sequence[ProbeTarget]
    selector: str  # the variable that chooses GPUs; empty for CPUs
    parts: Sequence[str]
    copy_seconds: float
    gemm_seconds: float
    hang_after: float


class ProbeStep(Struct, frozen=True):
    """What came of one step on one device."""

    step: str  # a part, or `import`, `open` or `end`
    subject: str = ""
    peer: str = ""  # that a copy went to
    staged: bool = False  # that copy went by way of the host's memory
    values: dict[str, float] = {}
    setup: str = ""
    facts: dict[str, str] = {}
    digest: str = ""  # of the GEMM's product
    period: tuple[float, float] = (0, 0)  # in which the GEMM ran, on the monotonic clock
    wrong: str = ""
    error: str = ""
    hung: bool = False


class ProbeRun(Struct, frozen=True):
    steps: list[ProbeStep]
    cut_short: str = ""  # why the probe did not reach its end


async def run_probe(host: Host, interpreter: Interpreter, plan: ProbePlan) -> ProbeRun:
    """Runs the whole plan. If the probe breaks off, the steps until then still count."""
    folder = Path(__file__).with_name("probe")
    modules = [text for name in _MODULES for text in (name, (folder / f"{name}.py").read_text())]
    loader, arguments = (folder / "loader.py").read_text(), [msgspec.json.encode(plan).decode(), *modules]
    try:
        done = await interpreter.run(host, loader, arguments, _ENV, keep=MAX_OUTPUT)
        said = one_line(done.stderr.strip().rpartition("\n")[2])
        why = done.find_interruption() or f"exited with status {done.status}{said and ': '}{said}"
    except DeadlineMissed as missed:
        done, why = missed.output, "did not end within its `timeout`"
    steps = []
    for line in done.stdout.splitlines():
        if line.startswith(_MARK):
            try:
                steps.append(msgspec.json.decode(line.removeprefix(_MARK), type=ProbeStep))
            except msgspec.DecodeError:
                return ProbeRun(steps, "the PyTorch test printed a line that cannot be read")
    return ProbeRun(steps, "" if steps and steps[-1].step == "end" else f"the PyTorch test {why}")

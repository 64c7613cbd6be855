"""Plans the load on each NUMA node's memory, within what is free, and judges what the workers say."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from nodevet.checks.active.base import measured
from nodevet.checks.active.conditions import Conditions, find_conditions
from nodevet.checks.base import failed, passed, skipped, unknown
from nodevet.config import Size
from nodevet.host import Host, cores
from nodevet.host.cores import NumaNode
from nodevet.host.limits import Limits, read_limits
from nodevet.host.load_runner import WorkerResult, run_load
from nodevet.model import Finding

SECONDS, BRIEF_SECONDS = 0.8, 0.3
TOLERANCE = 0.10  # one channel of eight is 12.5%
MOST_WORKERS = 64  # for each NUMA node
CACHES, FEWEST_CACHES = 8, 2  # the buffers' size, in sizes of the cache: as it is wanted, and as it still tells a speed
SMALLEST_WANTED = 256 << 20  # bytes for a NUMA node
LARGEST_BUFFER = 512 << 20  # bytes for a worker, which must fill it in a second
_USUAL_CACHE = 32 << 20  # if the kernel doesn't say
_PAGE = 2 << 20  # a huge one
_WORKER_BYTES = 8 << 20  # besides its buffer
_START, _BYTES_PER_SECOND = 0.1, 5e8  # how fast a worker gets, fills and checks its buffer


class NodeLoad(NamedTuple):
    number: int
    cpus: list[int]
    size: int  # bytes for each worker
    is_beyond_cache: bool


class MemoryPlan(NamedTuple):
    loads: list[NodeLoad]
    skips: list[Finding]
    load_seconds: float
    conditions: Conditions

    @property
    def seconds(self) -> float:
        return max((_START + self.load_seconds + each.size / _BYTES_PER_SECOND for each in self.loads), default=0.0)

    async def run(self, host: Host) -> list[Finding]:
        if not self.loads:
            return self.skips
        # All at once, since each NUMA node has channels of its own.
        workers = {cpu: (cpu, load.number, load.size) for load in self.loads for cpu in load.cpus}
        results = await run_load(host, "memory", list(workers.values()), self.load_seconds, workers, self.seconds)
        conditions = self.conditions.during(results.values())
        return [_judge(load, [results[cpu] for cpu in load.cpus], conditions) for load in self.loads] + self.skips


async def make_plan(host: Host) -> MemoryPlan:
    nodes, limits = await cores.list_numa_nodes(host), read_limits()
    obstacles = {node.number: _find_obstacle(node, limits) for node in nodes}
    usable = [node for node in nodes if not obstacles[node.number]]
    loads = []
    for node in usable:
        if load := _fit_load(node, limits.memory / len(usable), limits.cpus / len(usable)):
            loads.append(load)
        else:
            obstacles[node.number] = "has too little memory that we may take"
    # A node with no memory is no subject. Some machines list dozens, for devices that may never bring any.
    skips = [
        skipped(f"NUMA node {node.number} {why}", f"numa:{node.number}")
        for node in nodes
        if (why := obstacles[node.number]) and node.total != 0
    ]
    seconds = (BRIEF_SECONDS if host.workload.brief else SECONDS) + host.workload.sustain
    return MemoryPlan(loads, skips, seconds, await find_conditions(host))


def _find_obstacle(node: NumaNode, limits: Limits) -> str | None:
    if not node.cores:
        return "has no CPU that we may use"
    if node.total == 0 or (limits.memory_nodes and node.number not in limits.memory_nodes):
        return "has no memory that we may use"
    return None


def _fit_load(node: NumaNode, memory: float, quota: float) -> NodeLoad | None:
    """The largest load that takes at most half of what is free. Sizes only halve, so that most runs have the same."""
    room = min(memory, memory if node.available is None else node.available) / 2
    count = max(int(min(len(node.cores), MOST_WORKERS, quota)), 1)
    while count > 1 and count * (_WORKER_BYTES + _PAGE) > room:
        count //= 2
    chosen = [node.cores[step * len(node.cores) // count] for step in range(count)]  # some from each chiplet
    cache = sum(size for _, size in {cache for core in chosen for cache in core.caches}) or _USUAL_CACHE
    pages = math.ceil(min(max(cache * CACHES, SMALLEST_WANTED) / count, LARGEST_BUFFER) / _PAGE)
    while pages and count * (pages * _PAGE + _WORKER_BYTES) > room:
        pages //= 2
    is_beyond_cache = count * pages * _PAGE >= cache * FEWEST_CACHES
    return NodeLoad(node.number, [core.cpu for core in chosen], pages * _PAGE, is_beyond_cache) if pages else None


def _judge(load: NodeLoad, results: Sequence[WorkerResult], conditions: Conditions) -> Finding:
    subject, name = f"numa:{load.number}", f"the memory of NUMA node {load.number}"
    if wrong := next((each.wrong for each in results if each.wrong), None):
        return failed(subject, "wrong-answer", f"{name} gave wrong data: {wrong}")
    if any(each.hung for each in results):
        return failed(subject, "hung", f"the test of {name} did not finish")
    if error := next((each.error for each in results if each.error), None):
        return unknown(subject, f"{name} was not tested: {error}")
    size = Size(load.size * len(load.cpus))
    seen, setup = f"{size} in NUMA node {load.number} kept their pattern", f"{len(load.cpus)} cores, {size}"
    remark = next((each.remark for each in results if each.remark), "")
    if why := remark or ("" if load.is_beyond_cache else "that much nearly fits in the cache"):
        return passed(subject, f"{seen}, but there is no speed, as {why}")
    names = [name for name in results[0].speeds if all(name in each.speeds for each in results)]
    totals = {name: sum(each.speeds[name] for each in results) for name in names}
    speeds = (conditions.measure(name, total, "GB/s", setup, TOLERANCE) for name, total in totals.items())
    return measured(passed(subject, seen), *speeds)

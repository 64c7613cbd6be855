"""Whom the probe's results name, on boards of several designs."""

import asyncio
import contextlib
import os
from datetime import UTC, datetime
from itertools import permutations

import pytest
from checks.parts import fill, link
from machine import brief
from msgspec.structs import asdict

from nodevet.checks.active.gpus import TargetGpu
from nodevet.checks.pytorch import results
from nodevet.checks.pytorch.steps import ProbeRun, ProbeStep
from nodevet.checks.pytorch.wiring import GpuRoute, read_wiring
from nodevet.config import Duration
from nodevet.host import Host
from nodevet.host.nvml.readings import GpuReading, NvmlPoll
from nodevet.model import ComparedMeasurement, Device
from nodevet.policy import outliers

ADDRESSES = [f"0000:{0x10 + n:02x}:00.0" for n in range(8)]
GPUS = [f"gpu:{address[:-2]}" for address in ADDRESSES]
# For each GPU, the far ends of its NVLinks.
SWITCHED = [["0000:05:00.0"] * 18] * 8
MESH = [[ADDRESSES[m] for m in range(4) if m != n] * 6 for n in range(4)]
BRIDGED = [[ADDRESSES[n ^ 1]] * 12 for n in range(8)]
ONE_BRIDGE = [*BRIDGED[:2], [], []]


def judge(steps, count, routes=None):
    opened = [ProbeStep("open", gpu, facts={"torch": "2.8"}) for gpu in GPUS[:count]]
    opened += [ProbeStep("known_answer", gpu) for gpu in GPUS[:count]]
    devices = {gpu: results.TestedDevice(Device(gpu, product="H100")) for gpu in GPUS[:count]}
    routes = routes or dict.fromkeys(permutations(devices, 2), GpuRoute((0, 0), "PCIe"))
    return results.ProbeResults(ProbeRun([*opened, *steps]), devices, routes, Duration(60)).findings()


def problems(steps, count=4):
    return brief(each for each in judge(steps, count) if each.outcome != "pass")


def wire(machine, board):
    gpus = [TargetGpu(subject=GPUS[n], address=ADDRESSES[n], device=Device("")) for n in range(len(board))]
    poll = NvmlPoll(gpus=[GpuReading(n, address=ADDRESSES[n], peers=ends) for n, ends in enumerate(board)])

    async def main():
        with contextlib.closing(Host(machine.root)) as host:
            return await read_wiring(host.within(60), gpus, poll)

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("board", "slow", "named"),
    [
        (SWITCHED, (), []),
        (SWITCHED, (3,), [GPUS[3]]),
        (SWITCHED[:3], (0,), [GPUS[0]]),
        (MESH, (), []),
        (MESH, (2,), [GPUS[2]]),
        (MESH, (1, 2), ["link:0000:11:00-0000:12:00"]),
        (BRIDGED, (), []),
        (BRIDGED, (4, 5), ["link:0000:14:00-0000:15:00"]),
        (ONE_BRIDGE, (), []),
        (ONE_BRIDGE, (3,), [GPUS[3]]),
    ],
)
def test_a_slow_gpu_or_link_is_named_and_not_its_partners(machine, board, slow, named):
    def rate(one, other):
        designed = 370 if board[one] == SWITCHED[0] or ADDRESSES[other] in board[one] else 25
        return (
            designed
            * (0.8 if slow and set(slow) <= {one, other} else 1)
            * (0.6 if slow == (3,) and 3 in (one, other) else 1)
        )

    pairs = permutations(range(len(board)), 2)
    steps = [ProbeStep("peer_copy", GPUS[a], GPUS[b], values={"peer_copy": rate(a, b)}) for a, b in pairs]
    measurements = [
        ComparedMeasurement(**asdict(each), node="n", check="c", subject=finding.subject, time=datetime.now(UTC))
        for finding in judge(steps, len(board), wire(machine, board).routes)
        for each in finding.measurements
    ]
    assert sorted({each.subject for each in outliers.compare(measurements) if outliers.is_bad(each)}) == named


def test_pcie_routes_uplinks_and_near_cpus(machine):
    cpu = min(os.sched_getaffinity(0))
    for n, (port, node) in enumerate([("00:01", 0), ("00:01", 0), ("00:02", 0), ("00:03", 2)]):
        above = f"/sys/devices/pci0000:00/0000:{port}.0"
        widths = {"current_link_width": 8, "max_link_width": 16}
        fill(machine, above, widths)
        near = {"numa_node": node, "local_cpulist": "9000-9001" if node else f"{cpu},9000"}
        fill(machine, f"{above}/{ADDRESSES[n]}", near | widths)
        link(machine, f"/sys/bus/pci/devices/{ADDRESSES[n]}", f"{above}/{ADDRESSES[n]}")
    fill(machine, "/sys/devices/system/node", {"node0/distance": "10 21", "node2/distance": "21 10"})
    wiring = wire(machine, [[]] * 4)
    names = ["PCIe switch", "PCIe, NUMA distance 10", "PCIe, NUMA distance 21"]
    assert [wiring.routes[GPUS[0], other].name for other in GPUS[1:4]] == names
    assert [(wiring.cpus[gpu], wiring.uplinks[gpu]) for gpu in GPUS[2:4]] == [
        ((cpu,), "x16"),
        ((), "x16 not NUMA-bound"),
    ]


@pytest.mark.parametrize(
    ("digests", "expected"),
    [
        ("aaaa", []),
        ("aba", [f"fail {GPUS[1]} wrong-answer"]),
        ("ab", ["fail node wrong-answer"]),
        ("aabb", ["fail node wrong-answer"]),
        ("abcd", ["unknown node"]),
    ],
)
def test_the_majority_names_the_gpu_with_other_bits(digests, expected):
    assert (
        problems([ProbeStep("gemm", GPUS[n], digest=each) for n, each in enumerate(digests)], len(digests)) == expected
    )


@pytest.mark.parametrize(
    ("part", "trouble"),
    [
        ("gemm", {"wrong": "other bits"}),
        ("gemm", {"error": "CUDA error: an illegal instruction was"}),
        ("known_answer", {"wrong": "3 values wrong"}),
        ("known_answer", {"hung": True}),
    ],
)
def test_what_befalls_every_gpu_alike_is_blamed_on_none(part, trouble):
    steps = [ProbeStep(part, gpu, **trouble) for gpu in GPUS[:4]]
    assert problems(steps) == [f"unknown {gpu}" for gpu in GPUS[:4]]
    assert [line.split()[:2] for line in problems(steps[:1])] == [["fail", GPUS[0]]]


def test_a_card_that_this_pytorch_has_no_code_for_is_skipped():
    error = "RuntimeError: CUDA error: no kernel image is available for execution on the device"
    assert problems([ProbeStep("open", GPUS[3], error=error)]) == [f"skip {GPUS[3]}"]


@pytest.mark.parametrize(("board", "compared"), [([[]] * 4, False), (SWITCHED[:4], True)])
def test_copies_through_the_host_are_compared_only_where_a_link_should_carry_them(machine, board, compared):
    pairs = permutations(GPUS[:4], 2)
    steps = [ProbeStep("peer_copy", *pair, staged=True, values={"peer_copy": 20}) for pair in pairs]
    findings = judge(steps, 4, wire(machine, board).routes)
    assert {bool(each.better) for finding in findings for each in finding.measurements} == {compared}


def test_wrong_copies_name_the_gpu_that_they_share():
    def wrong(*pairs):
        return [ProbeStep("peer_copy", GPUS[a], GPUS[b], wrong="changed 1 word") for a, b in pairs]

    everywhere = [ProbeStep("all_reduce", gpu, wrong="wrong") for gpu in GPUS[:4]]
    assert problems(wrong((0, 2), (1, 2)) + everywhere) == [f"fail {GPUS[2]} wrong-answer"]
    assert problems(wrong((0, 2), (2, 0))) == problems(everywhere) == ["fail node wrong-answer"]
    assert problems([ProbeStep("peer_copy", GPUS[0], GPUS[1], hung=True)]) == ["fail node hung"]


@pytest.mark.parametrize(
    ("first", "others", "expected"),
    [
        ({"hung": True}, {"hung": True}, "fail node hung"),
        ({"hung": True}, {"values": {"all_reduce": 400}}, f"fail {GPUS[0]} hung"),
        ({"error": "CUDA error: uncorrectable NVLink error detected"}, {"hung": True}, f"fail {GPUS[0]} device-error"),
        ({"error": "CUDA error: unspecified launch failure"}, {"hung": True}, f"fail {GPUS[0]} device-error"),
        ({"error": "CUDA error: an illegal memory access was encountered"}, {"hung": True}, "unknown node"),
        ({"error": "NCCL error: unhandled system error"}, {"hung": True}, "unknown node"),
    ],
)
def test_a_broken_all_reduce_does_not_blame_the_ranks_that_waited(first, others, expected):
    steps = [ProbeStep("all_reduce", gpu, **(others if n else first)) for n, gpu in enumerate(GPUS[:4])]
    assert problems(steps) == [expected]

"""How long the default tests plan to take on a made-up node with eight GPUs, eight RDMA ports and every tool.

Nothing is loaded: these are the tests' own estimates, for a run with no suspect to measure again. The processors,
the memory and the drives are this machine's.
"""

import asyncio
import contextlib
import os
import sys
from unittest import mock

from harness import CHECKOUT, Figure

from nodevet.checks.active.base import ActiveTest
from nodevet.checks.active.host_test import HostTest
from nodevet.checks.defaults import DEFAULTS
from nodevet.host import Host
from nodevet.host.workload import Workload

PROGRAMS = "dcgmi", "all_reduce_perf", "nvbandwidth", "ib_write_bw"


def make_node(folder):
    """Gives the node's root, and the variables with which its driver and its tools are found."""
    from checks.parts import ib_port, script
    from gpu.standin import StandIn
    from machine import Machine

    machine, torch = Machine(folder / "root"), folder / "packages/torch"
    for number in range(8):
        ib_port(machine, f"mlx5_{number}")
    torch.mkdir(parents=True)
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text("__version__, cuda = '2.8.0', '12.8'")
    script(folder / "bin/python3", f'PYTHONPATH={torch.parent} exec {sys.executable} -S "$@"')
    for name in PROGRAMS:
        script(folder / "bin" / name, "exit 1")
    return machine.root, {**StandIn(folder / "nvml").env, "PATH": str(folder / "bin")}


async def plan(test, root, workload):
    with contextlib.closing(Host("/" if isinstance(test, HostTest) else root)) as host:
        host.workload = workload
        return await test.planned_seconds(host.within(60))


def measure(installation):
    sys.path.append(str(CHECKOUT / "tests"))
    from machine import make

    root, env = make_node(installation.folder / "test-plan")
    tests = {name: test for name, options in DEFAULTS.items() if isinstance(test := make(**options), ActiveTest)}
    with mock.patch.dict(os.environ, env, clear=True):
        usual, brief = (
            {name: asyncio.run(plan(test, root, workload)) for name, test in tests.items()}
            for workload in (Workload(), Workload(brief=True))
        )
    if missing := [name for name, seconds in usual.items() if not (seconds or name == "drive-speed")]:
        sys.exit(f"every test must find its hardware and its tool, but these have no plan: {', '.join(missing)}")
    for title, planned, target in ("nodevet test", usual, 120), ("a preflight, without its pairs", brief, 30):
        yield Figure(f"{title}: planned", sum(planned.values()), "s", target)
        yield from (Figure(f"  {name}", seconds, "s") for name, seconds in planned.items() if seconds)

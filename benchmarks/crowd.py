"""Thousands of simulated agents in one process. Each is the real link to the hub, with TLS and its own certificate."""

import asyncio
import asyncio.sslproto
import gc
import resource
from datetime import UTC, datetime
from types import SimpleNamespace

from msgspec.structs import replace

from nodevet.agent.fleet.link import HubLink
from nodevet.model import CheckResult, Event, Fault, Gpu, Verdict

CHECKS = tuple(CheckResult(f"check-{n}", "pass", 0.4) for n in range(15))
LABELS = {f"nvidia.com/label-number.{n}": "some-value" for n in range(20)}


def prepare():
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.sslproto.SSLProtocol.max_size = 4096
    gc.set_threshold(100_000, 50, 1000)  # a pause here would be measured as the hub's


class Node:
    """Stands in for the agent, its ledger and its journal: 8 GPUs, 15 checks and 21 labels."""

    def __init__(self, number, options):
        self.name = f"gpu{number:05}"
        gpus = tuple(
            Gpu(
                f"gpu:0000:{n:02x}:00",
                "healthy",
                f"GPU-{number:028}-{n:07}",
                n,
                "NVIDIA H100 80GB HBM3",
                f"{number:013}",
            )
            for n in range(8)
        )
        self.verdict = Verdict(node=self.name, state="healthy", checks=CHECKS, gpus=gpus)
        self.ledger = self.journal = self
        self.record = SimpleNamespace(boot_id="first")
        self.settings = SimpleNamespace(agent=SimpleNamespace(node=self.name))
        self.events, self._changed = [], asyncio.Event()
        self._labels = LABELS | {"nvidia.com/gpu.clique": f"cluster.{number // 18}"}
        self.task = asyncio.create_task(HubLink(self, options).reconcile())

    def labels(self):
        return self._labels

    def next_change(self):
        return self._changed

    async def after(self, cursor):
        return self.events[cursor : cursor + 50]

    async def record_event(self, code, message):
        self.note("action", code, message)

    def note(self, kind, code, message=""):
        self.events.append(
            Event(id=len(self.events) + 1, time=datetime.now(UTC), type=kind, code=code, message=message)
        )
        self._changed.set()
        self._changed = asyncio.Event()

    def fail(self):
        """With a code of its own, so that `fleet status` lists it alone."""
        about = {"check": "kernel", "subject": "gpu:0000:03:00", "code": self.name, "message": "it fell off the bus"}
        terms = {"severity": "critical", "scope": "node", "remedy": "reboot", "clears_on": "reboot"}
        fault = Fault(since=datetime.now(UTC), **about, **terms)
        self.verdict = replace(self.verdict, state="unhealthy", faults=(fault,))
        self.note("opened", self.name)

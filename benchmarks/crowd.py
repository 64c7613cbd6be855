"""Thousands of simulated agents in one process. Each is the real link to the hub, with TLS and its own certificate."""

import asyncio
import asyncio.sslproto
import contextlib
import functools
import gc
import random
import resource
import time
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

from msgspec.structs import replace

from nodevet.agent.fleet import messages
from nodevet.agent.fleet.link import HubLink
from nodevet.agent.measurements import SAVE_EVERY
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.model import Basis, Better, CheckResult, ComparedMeasurement, Comparison, Event, Fault, Gpu, Verdict
from nodevet.policy.outliers import group_of
from nodevet.policy.record import Cap

GPUS, CHECKS, NAMES = 8, 15, 13  # each GPU has a measurement of each name
MODEL = "NVIDIA H100 80GB HBM3"
SUBJECTS = tuple(f"gpu:0000:{n + 24:02x}:00" for n in range(GPUS))
LABELS = {f"nvidia.com/label-number.{n}": "some-value" for n in range(20)}
FACTS = {f"firmware.device-number-{n}": f"28.39.{1000 + n}" for n in range(30)}
MEASUREMENTS = tuple(
    ComparedMeasurement(
        *(f"speed_{n}", 100.0, "GB/s", Better.HIGHER, "torch 2.9, 700 W"),
        node="",
        check="pytorch",
        subject=subject,
        time=datetime.now(UTC),
        model=MODEL,
        comparison=Comparison.OK,
        expected=100.0,
        against=Basis.SIBLINGS,
    )
    for subject in SUBJECTS
    for n in range(NAMES)
)
GROUPS = set(map(group_of, MEASUREMENTS))
_ENCODED = messages.encode_measurements(MEASUREMENTS)


def prepare():
    """Makes this process fit for thousands of links. What the hub receives stays the same."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.sslproto.SSLProtocol.max_size = 4096
    gc.set_threshold(100_000, 50, 1000)  # a pause here would be measured as the hub's
    messages.encode_measurements = encode_quickly


def encode_quickly(latest):
    """The message of `encode_measurements`. That is so slow that one core could not keep a hub busy."""
    message = pb.LatestMeasurements()
    message.CopyFrom(_ENCODED)
    for encoded, each in zip(message.latest, latest, strict=True):
        encoded.node, encoded.uuid, encoded.value, encoded.expected = each.node, each.uuid, each.value, each.expected
    return message


class Link(HubLink):
    """The real link. It loads its credentials beforehand, so that the nodes can arrive in a rush."""

    def __init__(self, agent, options, facts):
        super().__init__(agent, options, facts)
        self.measurements_stored = False
        self._loaded = super()._credentials() if options.cert else None

    def _credentials(self):
        return self._loaded

    async def _send_measurements(self, stream):
        await super()._send_measurements(stream)
        self.measurements_stored = True  # the hub answers after its commit


class Node:
    """Stands in for the agent, its ledger and its journal: 8 GPUs, 15 checks, 21 labels, 30 facts, 104 measurements."""

    def __init__(self, number, options):
        self.name, self._chance = f"gpu{number:05}", random.Random(number)
        gpus = tuple(
            Gpu(subject, "healthy", f"GPU-{self._uuid()}", n, MODEL, f"{number:011}{n:02}", vbios="96.00.74.00.01")
            for n, subject in enumerate(SUBJECTS)
        )
        checks = tuple(CheckResult(f"check-{n}", "pass", round(self._chance.uniform(0, 50), 1)) for n in range(CHECKS))
        self.verdict = Verdict(node=self.name, state="healthy", checks=checks, gpus=gpus)
        self.ledger = self.journal = self
        self.cap_question = SimpleNamespace(is_open=False, next_change=self.next_change)
        self.record = SimpleNamespace(boot_id=self._uuid(), cap=Cap())
        self.settings = SimpleNamespace(agent=SimpleNamespace(node=self.name))
        self.measurements = SimpleNamespace(version=0, latest=self._measure)
        self.events, self._changed = [], asyncio.Event()
        self._labels = LABELS | {"nvidia.com/gpu.clique": f"cluster.{number // 18}"}
        self.link = Link(self, options, SimpleNamespace(latest=FACTS, kept_current=contextlib.nullcontext))

    def start(self):
        self.started = time.monotonic()
        self.task = asyncio.create_task(self.link.reconcile())

    def labels(self):
        return self._labels

    @property
    def for_hub(self):
        return self.verdict

    def next_change(self):
        return self._changed

    def begin_asking(self):
        """The hub has no `max_out`, so there is nothing to ask."""

    async def read_after(self, cursor):
        return self.events[cursor : cursor + 50]

    async def record_event(self, code, message):
        self.record_event_soon(code, message)

    def record_event_soon(self, code, message):
        self.note("action", code, message)

    def note(self, kind, code, message=""):
        self.events.append(
            Event(id=len(self.events) + 1, time=datetime.now(UTC), type=kind, code=code, message=message)
        )
        self._changed.set()
        self._changed = asyncio.Event()

    def fail(self):
        """With a code of its own, so that `fleet status` lists it alone."""
        about = {"check": "kernel", "subject": SUBJECTS[3], "code": self.name, "message": "it fell off the bus"}
        terms = {"severity": "critical", "scope": "node", "remedy": "reboot", "clears_on": "reboot"}
        fault = Fault(since=datetime.now(UTC), **about, **terms)
        self.verdict = replace(self.verdict, state="unhealthy", faults=(fault,))
        self.note("opened", self.name)

    async def measure_again(self):
        """Asks for the norms, and has new measurements sent with the next heartbeat, as a quick check does."""
        self.measurements.version += 1
        return await self.link.find_norms(GROUPS)

    def _measure(self):
        uuids, value = {gpu.subject: gpu.uuid for gpu in self.verdict.gpus}, functools.partial(self._chance.gauss, 100)
        return [
            replace(m, node=self.name, uuid=uuids[m.subject], value=value(2), expected=value(1)) for m in MEASUREMENTS
        ]

    def _uuid(self):
        return str(uuid.UUID(int=self._chance.getrandbits(128)))


async def keep_measuring(nodes):
    """Lets the nodes measure in turn, each as often as an agent sends the measurements of its quick checks."""
    loop = asyncio.get_running_loop()
    due = loop.time()
    async with asyncio.TaskGroup() as group:
        while True:
            for node in nodes:
                group.create_task(node.measure_again())
                due += SAVE_EVERY / len(nodes)
                await asyncio.sleep(due - loop.time())

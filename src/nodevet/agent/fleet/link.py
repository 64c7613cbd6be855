"""Sends the hub heartbeats, the verdict, labels, events and measurements, and asks it for permits and norms."""

import asyncio
import itertools
import random
import socket
import ssl
from collections.abc import Collection, Mapping
from functools import partial

from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from nodevet import __version__
from nodevet.agent.core import Agent
from nodevet.agent.fleet import messages
from nodevet.agent.fleet.cap import CapFollower
from nodevet.agent.fleet.facts import NodeFacts
from nodevet.agent.fleet.ordered_tests import OrderedTestRunner
from nodevet.agent.fleet.orders import execute_order
from nodevet.agent.fleet.stream import HubLost, HubStream, open_stream
from nodevet.agent.ledger import without_figures
from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet import CANCEL_TEST, NAME_CLASH, TEST, Disruption
from nodevet.api.hub_access import FleetOptions
from nodevet.api.v1 import ASK_CAP
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import BadInput, StoreError
from nodevet.model import Decision, Granted, Norm, Refused, one_line
from nodevet.runtime.backoff import backoff
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

LONGEST_PAUSE = 15.0  # seconds between tries
_NO_ANSWER = OSError, GRPCError, StreamTerminatedError, ProtocolError, H2Error


def retry_delay(failures: int, heartbeat: float, silent_after: float) -> float:
    """The seconds before the next try. They are spread from zero, so that a fleet doesn't reconnect all at once."""
    return backoff(failures, heartbeat, min(LONGEST_PAUSE, silent_after / 4), jitter=1)


class HubLink:
    def __init__(self, agent: Agent, options: FleetOptions, facts: NodeFacts | None = None) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._options = options
        self._stream: HubStream | None = None
        self._trouble = "the hub has not been reached yet"
        self._failures = 0  # in a row
        self._silent_after = 40.0  # seconds that the hub waits for us; a guess until it has said
        self._last_sent: object = None
        self._hub_in_trouble = False
        self._name_clashes = False
        self._hub_compares = False  # a hub of 0.1.0 doesn't
        self._sent_version: int | None = None  # of the measurements
        self._tests = OrderedTestRunner(agent)
        self._cap = CapFollower(agent.ledger)
        self._hub_caps = False
        self._facts = facts or NodeFacts(agent)

    async def permit(self, action: Disruption) -> Decision:
        """Asks the hub whether this node may be disrupted now. Without an answer, it may not."""
        if not (stream := self._stream):
            return Refused(self._trouble)
        try:  # with the verdict, by which the hub judges
            answer = await stream.request(permit_for=action, standing=self._changed_standing())
        except _NO_ANSWER:
            return Refused(f"the hub at {stream.where} did not answer")
        return Refused(one_line(answer.refusal)) if answer.refusal else Granted()

    async def find_norms(self, groups: Collection[str]) -> Mapping[str, Norm]:
        """Asks the hub what is usual in these groups of measurements. Without an answer, none has a norm."""
        if not ((stream := self._stream) and self._hub_compares and groups):
            return {}
        # A test that is cancelled must not leave half a message on the stream.
        asking = asyncio.create_task(stream.request(norms_for=messages.encode_groups(groups)))
        asking.add_done_callback(lambda _: asking.cancelled() or asking.exception())
        try:
            answer = await asyncio.shield(asking)
        except _NO_ANSWER:
            return {}
        return {group: Norm(norm.median, norm.deviation, norm.count) for group, norm in answer.norms.items()}

    async def reconcile(self) -> None:
        try:
            async with asyncio.TaskGroup() as group, self._facts.kept_current():
                group.create_task(self._cap.watch())
                await self._stay_connected()
        finally:
            self._tests.cancel("the agent's link to the hub was closed")

    async def _stay_connected(self) -> None:
        hubs = random.sample(self._options.endpoint, len(self._options.endpoint))
        await self._cap.pause(random.uniform(0, min(self._options.heartbeat, 1)))
        for where in itertools.cycle(hubs):
            # In a task of its own: a cancellation that comes just as the stream breaks would be raised as `HubLost`.
            async with asyncio.TaskGroup() as group:
                group.create_task(self._connect(where))
            self._failures += 1
            self._tests.note_hub(heard=False)
            if self._failures == len(hubs) + 1:  # a hub's restart is not worth a line in every node's history
                self._ledger.record_event_soon("hub-trouble", f"{self._trouble}; trying again")
            await self._cap.pause(retry_delay(self._failures - 1, self._options.heartbeat, self._silent_after))

    async def _connect(self, where: Endpoint) -> None:
        """Talks to one hub until that fails, and notes why."""
        orders: asyncio.Queue[pb.Order] = asyncio.Queue()
        try:
            # Read afresh, so that renewed credentials need no reload.
            tls, headers = await in_thread(self._credentials) if where.host else (None, {})
            async with open_stream(where, tls, headers, self._silent_after / 2) as stream, asyncio.TaskGroup() as group:
                group.create_task(stream.receive(partial(self._take_order, orders)))
                cursor = await self._send_hello(stream)
                group.create_task(self._execute_orders(stream, orders))
                if self._hub_caps:
                    group.create_task(self._ask_about_cap(stream))
                if self._hub_compares:
                    group.create_task(self._send_test_states(stream))
                await self._send_updates(stream, cursor)
        except (HubLost, BadInput, StoreError) as error:
            self._trouble = one_line(str(error))
        finally:
            self._stream = None

    def _credentials(self) -> tuple[ssl.SSLContext, dict[str, str]]:
        return self._options.context("h2", self._agent.settings.agent.node), self._options.headers()

    async def _send_hello(self, stream: HubStream) -> int:
        self._last_sent = None
        hello = pb.Hello(node=self._ledger.verdict.node, version=__version__, boot_id=self._ledger.record.boot_id)
        hello.host = one_line(socket.gethostname(), 64)
        welcome = (await stream.request(hello=hello, standing=self._changed_standing())).welcome
        self._silent_after = max(welcome.silent_after, 0.4)
        self._stream = stream
        self._hub_compares = welcome.compares
        self._hub_caps = welcome.caps
        self._cap.note_welcome(welcome)
        self._sent_version = None
        stream.timeout = self._silent_after / 2
        trouble_recorded = self._failures > len(self._options.endpoint)
        self._failures = 0
        if trouble_recorded:
            self._ledger.record_event_soon("hub-reached", f"the hub at {stream.where} answers")
        try:
            last = (await self._ledger.journal.read_after(welcome.cursor - 1))[:1] if welcome.cursor else []
        except StoreError:
            last = []
        put_back = any(e.id == welcome.cursor and abs(e.time.timestamp() - welcome.cursor_time) > 1e-3 for e in last)
        return 0 if put_back else welcome.cursor  # the hub drops the events that it already has

    async def _send_updates(self, stream: HubStream, cursor: int) -> None:
        loop, every = asyncio.get_running_loop(), min(self._options.heartbeat, self._silent_after / 4)
        due = loop.time() + random.uniform(0, every)
        while True:
            changed = self._ledger.next_change()
            try:
                events = await self._ledger.journal.read_after(cursor)
            except StoreError:  # the verdict must get through all the same
                events = []
            if (standing := self._changed_standing()) or events or loop.time() >= due:
                batch = messages.encode_events(events)
                answer = await stream.request(standing=standing, events=batch)
                cursor, due = batch[-1].id if batch else cursor, loop.time() + every
                self._tests.note_hub(heard=True)
                await self._record_hub_warnings(stream, answer)
            await self._send_measurements(stream)
            if not events:
                await set_or_after(changed, due - loop.time())

    async def _ask_about_cap(self, stream: HubStream) -> None:
        every = min(self._options.heartbeat, self._silent_after / 4)
        await self._cap.ask(lambda: stream.request(standing=self._changed_standing()), every)

    async def _send_measurements(self, stream: HubStream) -> None:
        measurements = self._agent.measurements
        if self._hub_compares and self._sent_version != measurements.version:
            self._sent_version = measurements.version
            await stream.request(measurements=messages.encode_measurements(measurements.latest()))

    async def _send_test_states(self, stream: HubStream) -> None:
        while True:
            changed = self._tests.next_change()
            if state := self._tests.state:
                await self._send_measurements(stream)  # the hub's norms must have them when the command asks
                if not (await stream.request(test=state, standing=self._changed_standing())).trouble:
                    self._tests.note_stored(state)
            await changed.wait()

    async def _record_hub_warnings(self, stream: HubStream, answer: pb.HubMessage) -> None:
        """Records the hub's database trouble, and a clash of our name, when they begin or end."""
        if bool(answer.trouble) != self._hub_in_trouble:
            self._hub_in_trouble = bool(answer.trouble)
            if answer.trouble:
                await self._ledger.record_event("hub-trouble", one_line(f"the hub at {stream.where} {answer.trouble}"))
            else:
                await self._ledger.record_event("hub-reached", f"the hub at {stream.where} has its database back")
        if bool(answer.name_clash) != self._name_clashes:
            self._name_clashes = bool(answer.name_clash)
            if clash := one_line(answer.name_clash):
                message = f"name clash at the hub: {clash}; give each its own agent.node"
                await self._ledger.record_event(NAME_CLASH, message)
            else:
                await self._ledger.record_event(f"{NAME_CLASH}-ended", "no other agent reports under this name now")

    def _changed_standing(self) -> pb.Standing | None:
        verdict, labels, facts = self._ledger.for_hub, self._agent.labels(), self._facts.latest
        if self._last_sent == (now := (without_figures(verdict), labels, facts)):
            return None
        self._last_sent = now
        return messages.encode_standing(verdict, labels, facts)

    def _take_order(self, orders: asyncio.Queue[pb.Order], order: pb.Order) -> None:
        if order.verb == ASK_CAP:  # it doesn't queue behind an order that waits for the answer
            self._cap.note_stale()
        else:
            orders.put_nowait(order)

    async def _execute_orders(self, stream: HubStream, orders: asyncio.Queue[pb.Order]) -> None:
        while order := await orders.get():
            if order.verb in (TEST, CANCEL_TEST):
                self._tests.take(order)
                continue
            done = await asyncio.shield(execute_order(self._agent, order))
            await stream.send(done=done, standing=self._changed_standing())

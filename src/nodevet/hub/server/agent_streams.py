"""Serves the agents' streams: stores what they report, answers them, and sends them orders."""

import asyncio
import random
from datetime import timedelta
from functools import partial
from typing import Any

from grpclib.const import Status
from grpclib.exceptions import GRPCError
from grpclib.server import Stream

from nodevet.api.fleet import MAX_GROUPS, Disruption
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import BadInput, StoreError
from nodevet.hub import brake, cap, name_clashes, nodes, ordered_tests, orders
from nodevet.hub.core import Hub
from nodevet.hub.ordered_tests import ORDERED_TESTS
from nodevet.hub.packing import MEASUREMENTS, pack
from nodevet.hub.records import CLAIMS, CONNECTIONS, HUBS, NODES, ORDERS, AgentStream, NodeConnection
from nodevet.hub.server import messages, results
from nodevet.hub.server.access import Principal
from nodevet.hub.server.order_sender import OrderSender
from nodevet.hub.storage import Changes, Transaction
from nodevet.hub.storage.replica import Step
from nodevet.model import Decision, Refused, one_line
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.runtime.threads import in_thread

HELLO_WITHIN = 20.0  # seconds
BURST, PER_SECOND = 100, 25  # messages of one node
BYTES_PER_SECOND = 256 * 1024
KEPT_WITHOUT_POSTGRES = 300.0  # seconds; another hub may have started since, and have the database
SKEW = 5.0  # seconds; less may be the message's own delay
NodeStream = Stream[pb.NodeMessage, pb.HubMessage]


class Superseded(Exception):
    """The node was found silent or forgotten, or this stream was given up for a newer one."""


class AgentStreams:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.handlers: dict[str, set[StreamHandler]] = {}
        hub.store.listeners.append(self._on_change)

    async def serve(self, stream: NodeStream, principal: Principal, peer: str) -> None:
        handler = StreamHandler(self, stream)
        self.hub.heartbeats.sessions.add(handler.session)
        try:
            async with handler.deadline:
                await handler.receive_hello(principal, peer)
                await handler.serve()
        except (TimeoutError, Superseded):
            why = "the stream was late, the node was forgotten, or the hub needs its events again"
            raise GRPCError(Status.ABORTED, why) from None
        finally:
            self._remove(handler)

    def _remove(self, handler: "StreamHandler") -> None:
        self.hub.heartbeats.sessions.discard(handler.session)
        if handler in (theirs := self.handlers.get(handler.name, set())):
            theirs.remove(handler)
            if not theirs:
                del self.handlers[handler.name]

    def _on_change(self, changes: Changes) -> None:
        for name in changes.get(CONNECTIONS, {}):
            conn = self.hub.view[CONNECTIONS].get(name)
            for handler in list(self.handlers.get(name, ())):
                must_resend = handler.behind_since and not self.hub.store.trouble
                if must_resend or not conn or not conn.admits(handler.session):
                    self._remove(handler)
                    handler.deadline.reschedule(0)  # ends the stream
        for name in {*changes.get(ORDERS, ()), *changes.get(ORDERED_TESTS, ())}:
            for handler in self.handlers.get(name, ()):
                handler.orders.send_new(name)
        for name in changes.get(CLAIMS, ()):
            for handler in self.handlers.get(name, ()):
                handler.orders.follow_cap(name)


class StreamHandler:
    """Serves one agent's stream, from its hello until it ends."""

    def __init__(self, streams: AgentStreams, stream: NodeStream) -> None:
        self.name = ""
        self.session = random.getrandbits(53)
        self.deadline = asyncio.timeout(HELLO_WITHIN)
        # Since when it has had events that could not be stored. On its next stream, the agent sends them again.
        self.behind_since: float | None = None
        self._streams = streams
        self._hub = streams.hub
        self._stream = stream
        self._hello = pb.Hello()
        self._began = 0.0  # by the agent's clock
        self._skew = timedelta()  # to add to the node's times
        self._lag = float("inf")  # seconds by which the last message seemed late
        self._sending = asyncio.Lock()
        self.orders = OrderSender(self._hub, self._send)

    async def receive_hello(self, principal: Principal, peer: str) -> None:
        hub, first = self._hub, await self._stream.recv_message()
        if not first or not first.HasField("standing") or not nodes.NAME.fullmatch(first.hello.node):
            raise BadInput("a stream must begin with a hello that names the node, and its verdict")
        self.name = name = first.hello.node.lower()
        principal.require_node(name)
        self.deadline.reschedule(None)
        self._read_clock(first)
        self._hello.CopyFrom(first.hello)
        self._began = first.sent.ToMicroseconds() / 1e6
        report = messages.read_report(first.standing, first.hello, self._skew, hub.store.now())
        agent, sent = messages.describe_agent(first.hello, peer), (self._began, self._began)

        def step(tx: Transaction) -> None:
            new = AgentStream(session=self.session, hub=hub.id, agent=agent, standing=report, heard=tx.now, sent=sent)
            other_hubs = hub.heartbeats.other_live_hubs(tx[HUBS], tx.now)
            name_clashes.add_stream(tx, name, new, other_hubs, hub.heartbeats.sessions)
            brake.end_permit_if_done(tx, name)

        hub.heartbeats.record_hello(name)
        if not (await hub.outage.change(step))[1]:
            self._redirect_if_possible()
        if first.events or first.permit_for:
            await self._store_message(first)
        if not (conn := hub.view[CONNECTIONS][name]).admits(self.session):
            raise Superseded
        self._streams.handlers.setdefault(name, set()).add(self)
        welcome = pb.Welcome(cursor=conn.cursor, cursor_time=conn.cursor_time, silent_after=hub.options.silent_after)
        welcome.compares = True
        welcome.caps = hub.options.max_out is not None
        await self._answer(welcome=welcome)
        self.orders.send_new(name)

    async def serve(self) -> None:
        loop, hub = asyncio.get_running_loop(), self._hub
        limit = TokenBucket(BURST, 1 / PER_SECOND)
        async for message in self._stream:
            hub.heartbeats.record_heartbeat(self.name)
            self._read_clock(message)
            decision = None
            has_content = any(field.name not in ("sent", "norms_for") for field, _ in message.ListFields())
            if has_content or hub.view[CONNECTIONS][self.name].streams:
                decision = await self._store_message(message)
            behind_for = loop.time() - self.behind_since if self.behind_since else 0
            if hub.heartbeats.cut_off or (hub.store.database.shared and behind_for > KEPT_WITHOUT_POSTGRES):
                raise StoreError("this hub has lost its database")
            if not message.HasField("done"):
                await self._answer(decision, norms=await self._find_norms(message) if message.norms_for else None)
            if message.HasField("test"):
                self.orders.follow_test(self.name, message.test)
            await limit.wait(max(1, message.ByteSize() * PER_SECOND / BYTES_PER_SECOND))
            del message  # else each stream would hold its last one until the next

    def _redirect_if_possible(self) -> None:
        """Ends the stream if there is another hub, which may be able to store what this one can't."""
        if not self._hub.heartbeats.is_only_hub:
            raise StoreError(self._hub.store.trouble)

    async def _answer(self, decision: Decision | None = None, **fields: Any) -> None:
        node, trouble = self._hub.view[NODES].get(self.name), self._hub.store.trouble
        clash = node.name_clash if node else ""
        refusal = decision.reason if isinstance(decision, Refused) else ""
        capped = cap.find_reason_capped(self._hub.view, self.name, self._hub.options) or ""
        self.orders.told_capped = bool(capped)
        await self._send(pb.HubMessage(refusal=refusal, trouble=trouble, name_clash=clash, capped=capped, **fields))

    async def _find_norms(self, message: pb.NodeMessage) -> dict[str, pb.Norm]:
        """The norms that a node asks for. In a second round, they include all that the first has measured."""
        wanted = ordered_tests.find_wanted(self._hub.view, self.name, self._hub.store.now())
        norms = await self._hub.measurements.norms(as_of=wanted[1].round_began if wanted else None)
        found = {group: norms[group] for group in message.norms_for[:MAX_GROUPS] if group in norms}
        return {key: pb.Norm(median=n.median, deviation=n.deviation, count=n.count) for key, n in found.items()}

    def _read_clock(self, message: pb.NodeMessage) -> None:
        """Estimates the node's clock skew by the lesser of two readings: one may have waited for a paused hub."""
        lag = self._hub.store.now().timestamp() - message.sent.seconds if message.HasField("sent") else 0
        behind = min(lag, self._lag)
        self._skew = timedelta(seconds=round(behind) if SKEW < abs(behind) < 1e12 else 0)
        self._lag = lag

    async def _send(self, message: pb.HubMessage) -> None:
        async with self._sending:
            await self._stream.send_message(message)

    async def _store_message(self, message: pb.NodeMessage) -> Decision | None:
        """Stores a message. If it asks for a permit, this returns the decision."""
        hub, name, hello, skew, now = self._hub, self.name, self._hello, self._skew, self._hub.store.now()
        report = messages.read_report(message.standing, hello, skew, now) if message.HasField("standing") else None
        events = messages.read_events(message, now)
        sent = self._began, message.sent.ToMicroseconds() / 1e6
        has_results = message.HasField("measurements") or message.HasField("test")
        store_results = None
        if message.test.HasField("report"):
            store_results = await in_thread(partial(self._read_results, message))
        elif has_results:  # a thread would cost more than the usual hundred measurements do
            store_results = self._read_results(message)
        if self.behind_since:  # storing these would move the cursor past the earlier ones
            events = []

        def step(tx: Transaction) -> Decision | None:
            if not tx[CONNECTIONS].get(name, NodeConnection()).admits(self.session):
                raise Superseded
            if tx.is_stored and message.HasField("done"):
                orders.record_answer(tx, name, message.done.order, message.done.events, message.done.problem)
                ordered_tests.record_refusal(tx, name, message.done.order, message.done.problem)
            if tx.is_stored and store_results:
                store_results(tx)
            name_clashes.record_message(tx, name, self.session, sent, report)
            if not tx.is_stored:
                return Refused(one_line(f"the hub {hub.store.trouble}")) if message.permit_for else None
            if events and (gap := nodes.add_events(tx, name, events, skew)):
                name_clashes.hold_gap(tx, name, self.session, gap)
            if report:
                brake.end_permit_if_done(tx, name)
            if not (action := message.permit_for):
                return None
            if action not in tuple(Disruption):
                return Refused(f"the hub is too old to permit {one_line(action, 64)!r}")
            return brake.request_permit(tx, name, Disruption(action), hub.options)

        decision, stored = await hub.outage.change(step)
        if not stored:
            self._redirect_if_possible()
            if events or has_results or message.HasField("done"):
                self.behind_since = self.behind_since or asyncio.get_running_loop().time()
                hub.outage.keep_unsaved([name], hub.outage.unsaved)
        return decision

    def _read_results(self, message: pb.NodeMessage) -> Step:
        """Reads and packs the measurements and the state of a test, and returns the step that stores them."""
        name, now, test = self.name, self._hub.store.now(), message.test
        latest = results.read_measurements(message.measurements.latest, name, self._skew, now)
        packed, report = pack(latest, now - timedelta(seconds=self._hub.options.measurements_for)), b""
        if test.HasField("report"):
            report = ordered_tests.pack_report(results.read_test_report(test.report, name, self._skew, now))

        def step(tx: Transaction) -> None:
            if message.HasField("measurements"):
                tx[MEASUREMENTS][name] = packed
            if test.order:
                progress = results.read_progress(test.progress)
                ordered_tests.record_state(tx, name, test.order, progress, report, test.problem)

        return step

"""The agents' streams."""

import asyncio
import contextlib
from datetime import timedelta

import msgspec
from google.protobuf import json_format
from grpclib.const import Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.server import Stream
from h2.exceptions import H2Error

from nodevet.agent.store import StoreError
from nodevet.api.fleet import Disruption
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.api.wire import from_message
from nodevet.errors import BadInput
from nodevet.hub import brake, nodes, orders
from nodevet.hub.core import Hub
from nodevet.hub.records import ORDERS, TIES, Tie
from nodevet.hub.server.access import Visitor
from nodevet.hub.storage import Changes, Turn
from nodevet.model import Event, Verdict, one_line

HELLO_WITHIN = 20.0  # seconds
BURST, A_SECOND = 100, 25  # messages of one node
BYTES_A_SECOND = 256 * 1024
MAX_EVENTS, MAX_PARTS = 100, 5000  # in one message
_ANSWER = pb.HubMessage()


class Attendance:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.lines: dict[str, Line] = {}
        hub.store.listeners.append(self._follow)

    async def attend(self, stream: "Stream[pb.NodeMessage, pb.HubMessage]", visitor: Visitor) -> None:
        line = None
        try:
            async with asyncio.timeout(HELLO_WITHIN) as deadline:
                line = Line(self, stream, deadline)
                await line.greet(visitor)
                await line.serve()
        except (TimeoutError, nodes.Superseded):
            why = "the stream was late, the node was forgotten, or another agent speaks for it"
            raise GRPCError(Status.ABORTED, why) from None
        finally:
            if line and self.lines.get(line.name) is line:
                del self.lines[line.name]

    def _follow(self, changes: Changes) -> None:
        for name, tie in changes.get(TIES, {}).items():
            if (line := self.lines.get(name)) and (not tie or tie.session != line.session):
                self.lines.pop(name).hang_up()
        for name in changes.get(ORDERS, {}):
            if line := self.lines.get(name):
                line.pass_on_orders()


class Line:
    def __init__(
        self, attendance: Attendance, stream: "Stream[pb.NodeMessage, pb.HubMessage]", end: asyncio.Timeout
    ) -> None:
        self.name = ""
        self.session = 0
        self._attendance = attendance
        self._hub = attendance.hub
        self._stream = stream
        self._end = end
        self._skew, self._behind = timedelta(), float("inf")
        self._sending = asyncio.Lock()
        self._passed: set[str] = set()
        self._passing: asyncio.Task[None] | None = None

    async def greet(self, visitor: Visitor) -> None:
        hub, first = self._hub, await self._stream.recv_message()
        if not first or not first.HasField("standing") or not nodes.NAME.fullmatch(first.hello.node):
            raise BadInput("a stream must begin with a hello that names the node, and its verdict")
        self.name = first.hello.node.lower()
        visitor.require_node(self.name)
        self._end.reschedule(None)
        hub.watch.greet(self.name)
        self._read_clock(first)
        tie, _ = await self._take(first, greeting=True)
        if hub.view[TIES][self.name].session != tie.session:
            raise nodes.Superseded
        self.session, self._attendance.lines[self.name] = tie.session, self
        await self._send(
            pb.HubMessage(
                welcome=pb.Welcome(
                    cursor=tie.cursor, cursor_time=tie.cursor_time, silent_after=hub.options.silent_after
                )
            )
        )
        self.pass_on_orders()

    async def serve(self) -> None:
        loop, hub, spent_until = asyncio.get_running_loop(), self._hub, 0.0
        async for message in self._stream:
            if hub.watch.cut_off:
                raise StoreError("this hub has lost its database")
            hub.watch.hear(self.name)
            self._read_clock(message)
            refusal = ""
            if message.events or message.permit_for or message.HasField("standing") or message.HasField("done"):
                _, refusal = await self._take(message)
            if not message.HasField("done"):
                await self._send(pb.HubMessage(refusal=refusal) if refusal else _ANSWER)
            spent_until = max(spent_until, loop.time() - BURST / A_SECOND) + max(
                1 / A_SECOND, message.ByteSize() / BYTES_A_SECOND
            )
            if spent_until > loop.time():
                await asyncio.sleep(spent_until - loop.time())

    def _read_clock(self, message: pb.NodeMessage) -> None:
        """The lesser of two readings, as one message may have waited for a hub that was paused."""
        behind = self._hub.store.now().timestamp() - message.sent.seconds if message.HasField("sent") else 0
        self._skew, self._behind = nodes.skew(min(behind, self._behind)), behind

    def hang_up(self) -> None:
        self._end.reschedule(0)

    def pass_on_orders(self) -> None:
        if self.name in self._hub.view[ORDERS] and (not self._passing or self._passing.done()):
            self._passing = asyncio.create_task(self._pass_on())

    async def _pass_on(self) -> None:
        with contextlib.suppress(OSError, StreamTerminatedError, ProtocolError, H2Error):
            while fresh := self._fresh_orders():
                await self._send(pb.HubMessage(orders=fresh))

    def _fresh_orders(self) -> list[pb.Order]:
        now = self._hub.store.now()
        waiting = [order for order in self._hub.view[ORDERS].get(self.name, ()) if order.changed is None]
        fresh, self._passed = [o for o in waiting if o.id not in self._passed], {order.id for order in waiting}
        return [
            pb.Order(
                **{key: getattr(order, key) for key in ("id", "verb", "words", "by", "reason")},
                seconds_left=max(0, ((order.until or now) - now).total_seconds()),
                age=max(0, (now - order.given).total_seconds()),
            )
            for order in fresh
        ]

    async def _send(self, message: pb.HubMessage) -> None:
        async with self._sending:
            await self._stream.send_message(message)

    async def _take(self, message: pb.NodeMessage, greeting: bool = False) -> tuple[Tie, str]:
        """Stores it. Returns why there is no permit, if one was asked for."""
        hub, name = self._hub, self.name
        said = message.standing.verdict
        parts = len(said.checks) + len(said.faults) + len(said.gpus) + len(said.waiting_for) + len(said.silences)
        parts += len(message.standing.labels)
        if len(message.events) > MAX_EVENTS or parts > MAX_PARTS:
            raise BadInput(
                f"a message may have at most {MAX_EVENTS} events, and {MAX_PARTS} checks, faults and the like"
            )
        try:
            verdict = from_message(message.standing.verdict, Verdict) if message.HasField("standing") else None
            events = [from_message(event, Event) for event in message.events]
            action = Disruption(message.permit_for) if message.permit_for else None
        except (msgspec.ValidationError, json_format.Error, ValueError, OverflowError) as error:
            raise BadInput(one_line(f"the hub can't read this, and may be older than the agent: {error}")) from None
        labels, skew = dict(message.standing.labels), self._skew
        hello = {key: one_line(getattr(message.hello, key), 64) for key in ("version", "boot_id")} if greeting else {}

        def step(turn: Turn) -> tuple[Tie, str]:
            if greeting:
                nodes.greet(turn, name, hub.id)
            else:
                nodes.require_session(turn, name, self.session)
            if message.HasField("done"):
                orders.answer(turn, name, message.done.order, message.done.events, message.done.problem)
            if events:
                nodes.add_events(turn, name, events, skew)
            if verdict:
                nodes.stand(turn, name, verdict, labels, skew, **hello)
                brake.take_back(turn, name)
            return turn[TIES][name], brake.ask(turn, name, action, hub.options) if action else ""

        return await hub.store.change(step)

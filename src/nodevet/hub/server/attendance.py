"""The agents' streams."""

import asyncio
import contextlib
import random
from datetime import timedelta
from functools import partial

from grpclib.const import Status
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.server import Stream
from h2.exceptions import H2Error

from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import BadInput, StoreError
from nodevet.hub import brake, namesakes, nodes, orders
from nodevet.hub.core import Hub
from nodevet.hub.records import HUBS, NODES, ORDERS, TIES, AgentStream
from nodevet.hub.server import messages
from nodevet.hub.server.access import Visitor
from nodevet.hub.storage import Changes, Turn
from nodevet.model import one_line
from nodevet.runtime.rate_limit import TokenBucket

HELLO_WITHIN = 20.0  # seconds
BURST, A_SECOND = 100, 25  # messages of one node
BYTES_A_SECOND = 256 * 1024
KEPT_WITHOUT_POSTGRES = 300.0  # seconds; another hub may have started since, and have the database


class Attendance:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.lines: dict[str, set[Line]] = {}
        hub.store.listeners.append(self._follow)

    async def attend(self, stream: "Stream[pb.NodeMessage, pb.HubMessage]", visitor: Visitor, peer: str) -> None:
        line = None
        try:
            async with asyncio.timeout(HELLO_WITHIN) as deadline:
                line = Line(self, stream, deadline)
                self.hub.watch.sessions.add(line.session)
                await line.greet(visitor, peer)
                await line.serve()
        except (TimeoutError, nodes.Superseded):
            why = "the stream was late, the node was forgotten, or the hub needs its events again"
            raise GRPCError(Status.ABORTED, why) from None
        finally:
            if line:
                self._remove(line)

    def _remove(self, line: "Line") -> None:
        self.hub.watch.sessions.discard(line.session)
        if line in (theirs := self.lines.get(line.name, set())):
            theirs.remove(line)
            if not theirs:
                del self.lines[line.name]

    def _follow(self, changes: Changes) -> None:
        for name in changes.get(TIES, {}):
            tie = self.hub.view[TIES].get(name)
            for line in list(self.lines.get(name, ())):
                if not tie or not tie.admits(line.session) or (line.behind and not self.hub.store.trouble):
                    self._remove(line)
                    line.hang_up()
        for name in changes.get(ORDERS, {}):
            for line in self.lines.get(name, ()):
                line.pass_on_orders()


class Line:
    def __init__(
        self, attendance: Attendance, stream: "Stream[pb.NodeMessage, pb.HubMessage]", end: asyncio.Timeout
    ) -> None:
        self.name = ""
        self.session = random.getrandbits(53)
        # Since when it has had events that could not be stored. On its next stream, the agent sends them again.
        self.behind: float | None = None
        self._attendance = attendance
        self._hub = attendance.hub
        self._stream = stream
        self._end = end
        self._hello = pb.Hello()
        self._began = 0.0  # by the agent's clock
        self._skew, self._lag = timedelta(), float("inf")
        self._sending = asyncio.Lock()
        self._passed: set[str] = set()
        self._passing: asyncio.Task[None] | None = None

    async def greet(self, visitor: Visitor, peer: str) -> None:
        hub, first = self._hub, await self._stream.recv_message()
        if not first or not first.HasField("standing") or not nodes.NAME.fullmatch(first.hello.node):
            raise BadInput("a stream must begin with a hello that names the node, and its verdict")
        self.name = name = first.hello.node.lower()
        visitor.require_node(name)
        self._end.reschedule(None)
        self._read_clock(first)
        self._hello.CopyFrom(first.hello)
        self._began = first.sent.ToMicroseconds() / 1e6
        standing = messages.standing(first.standing, first.hello, self._skew, hub.store.now())
        agent, sent = messages.agent(first.hello, peer), (self._began, self._began)

        def step(turn: Turn) -> None:
            stream = AgentStream(
                session=self.session, hub=hub.id, agent=agent, standing=standing, heard=turn.now, sent=sent
            )
            namesakes.join(turn, name, stream, hub.watch.others(turn[HUBS], turn.now), hub.watch.sessions)
            brake.take_back(turn, name)

        hub.watch.greet(name)
        if not (await hub.outage.change(step, step))[1]:
            self._send_elsewhere()
        if first.events or first.permit_for:
            await self._take(first)
        if not (tie := hub.view[TIES][name]).admits(self.session):
            raise nodes.Superseded
        self._attendance.lines.setdefault(name, set()).add(self)
        welcome = pb.Welcome(cursor=tie.cursor, cursor_time=tie.cursor_time, silent_after=hub.options.silent_after)
        await self._answer(welcome=welcome)
        self.pass_on_orders()

    async def serve(self) -> None:
        loop, hub = asyncio.get_running_loop(), self._hub
        limit = TokenBucket(BURST, 1 / A_SECOND)
        async for message in self._stream:
            hub.watch.hear(self.name)
            self._read_clock(message)
            refusal = ""
            news = message.events or message.permit_for or message.HasField("standing") or message.HasField("done")
            if news or hub.view[TIES][self.name].streams:
                refusal = await self._take(message)
            too_long = self.behind and loop.time() - self.behind > KEPT_WITHOUT_POSTGRES and hub.store.database.shared
            if hub.watch.cut_off or too_long:
                raise StoreError("this hub has lost its database")
            if not message.HasField("done"):
                await self._answer(refusal=refusal)
            await limit.wait(max(1, message.ByteSize() * A_SECOND / BYTES_A_SECOND))

    def _send_elsewhere(self) -> None:
        """Another hub may be able to store what we can't."""
        if not self._hub.watch.alone:
            raise StoreError(self._hub.store.trouble)

    async def _answer(self, refusal: str = "", welcome: pb.Welcome | None = None) -> None:
        node, trouble = self._hub.view[NODES].get(self.name), self._hub.store.trouble
        clash = node.name_clash if node else ""
        await self._send(pb.HubMessage(welcome=welcome, refusal=refusal, trouble=trouble, name_clash=clash))

    def _read_clock(self, message: pb.NodeMessage) -> None:
        """The lesser of two readings, as one message may have waited for a hub that was paused."""
        behind = self._hub.store.now().timestamp() - message.sent.seconds if message.HasField("sent") else 0
        self._skew, self._lag = nodes.skew(min(behind, self._lag)), behind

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
                **{key: getattr(order, key) for key in ("id", "verb", "words", "by", "reason", "forget")},
                seconds_left=max(0, ((order.until or now) - now).total_seconds()),
                age=max(0, (now - order.given).total_seconds()),
            )
            for order in fresh
        ]

    async def _send(self, message: pb.HubMessage) -> None:
        async with self._sending:
            await self._stream.send_message(message)

    async def _take(self, message: pb.NodeMessage) -> str:
        """Stores it. Returns why there is no permit, if one was asked for."""
        hub, name, skew, now = self._hub, self.name, self._skew, self._hub.store.now()
        standing = messages.standing(message.standing, self._hello, skew, now) if message.HasField("standing") else None
        events, action = messages.events(message, now), messages.action(message)
        sent = self._began, message.sent.ToMicroseconds() / 1e6
        if self.behind:  # storing these would move the cursor past the earlier ones
            events = []

        def step(turn: Turn, stored: bool) -> str:
            nodes.require_session(turn, name, self.session)
            if stored and message.HasField("done"):
                orders.answer(turn, name, message.done.order, message.done.events, message.done.problem)
            namesakes.hear(turn, name, self.session, sent, standing)
            if not stored:
                return one_line(f"the hub {hub.store.trouble}") if action else ""
            if events and (gap := nodes.add_events(turn, name, events, skew)):
                namesakes.hold_gap(turn, name, self.session, gap)
            if standing:
                brake.take_back(turn, name)
            return brake.ask(turn, name, action, hub.options) if action else ""

        refusal, stored = await hub.outage.change(partial(step, stored=True), partial(step, stored=False))
        if not stored:
            self._send_elsewhere()
            if events or message.HasField("done"):
                self.behind = self.behind or asyncio.get_running_loop().time()
                hub.outage.hold([name], hub.outage.unsaved)
        return refusal

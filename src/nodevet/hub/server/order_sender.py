"""Sends one agent's stream the orders that wait for its node."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from grpclib.exceptions import ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from nodevet.api.fleet import CANCEL_TEST, TEST
from nodevet.api.v1 import ASK_CAP
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.hub import ordered_tests
from nodevet.hub.core import Hub
from nodevet.hub.records import CLAIMS, ORDERS


class OrderSender:
    """Sends each order once on this stream. An agent that works on a test which is no longer wanted is told to stop."""

    def __init__(self, hub: Hub, send: Callable[[pb.HubMessage], Awaitable[None]]) -> None:
        self.told_capped = False  # by the latest answer
        self._hub = hub
        self._send = send
        self._sent: set[str] = set()
        self._testing = ""  # the order that the agent says it works on
        self._task: asyncio.Task[None] | None = None

    def follow_test(self, name: str, state: pb.OrderedTestState) -> None:
        self._testing = "" if state.HasField("report") or state.problem else state.order[:64]
        self.send_new(name)

    def follow_cap(self, name: str) -> None:
        if self._is_cap_stale(name):
            self._start(name)

    def send_new(self, name: str) -> None:
        view = self._hub.view
        if self._testing or name in view[ORDERS] or name in view[ordered_tests.ORDERED_TESTS]:
            self._start(name)

    def _start(self, name: str) -> None:
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._send_all(name))

    async def _send_all(self, name: str) -> None:
        with contextlib.suppress(OSError, StreamTerminatedError, ProtocolError, H2Error):
            while fresh := self._take_fresh(name):
                await self._send(pb.HubMessage(orders=fresh))

    def _take_fresh(self, name: str) -> list[pb.Order]:
        waiting = [*self._operators_orders(name), *self._test_orders(name)]
        fresh = [order for order in waiting if order.id not in self._sent]
        self._sent = {order.id for order in waiting}
        if self._is_cap_stale(name):
            self.told_capped = not self.told_capped
            fresh.append(pb.Order(verb=ASK_CAP))
        return fresh

    def _is_cap_stale(self, name: str) -> bool:
        claim = self._hub.view[CLAIMS].get(name)
        return self._hub.options.max_out is not None and bool(claim and claim.capped) != self.told_capped

    def _operators_orders(self, name: str) -> Iterator[pb.Order]:
        now = self._hub.store.now()
        for order in self._hub.view[ORDERS].get(name, ()):
            if order.changed is None:
                yield pb.Order(
                    **{key: getattr(order, key) for key in ("id", "verb", "words", "by", "reason", "forget")},
                    seconds_left=max(0, ((order.until or now) - now).total_seconds()),
                    age=max(0, (now - order.given).total_seconds()),
                )

    def _test_orders(self, name: str) -> Iterator[pb.Order]:
        wanted = ordered_tests.find_wanted(self._hub.view, name, self._hub.store.now())
        if self._testing and not (wanted and wanted[0].id == self._testing):
            yield pb.Order(id=f"{CANCEL_TEST}.{self._testing}", verb=CANCEL_TEST, words=[self._testing])
        if wanted:
            test, run = wanted
            yield pb.Order(
                id=test.id, verb=TEST, words=test.checks, seconds_left=run.seconds, by=run.by, reason=run.reason
            )

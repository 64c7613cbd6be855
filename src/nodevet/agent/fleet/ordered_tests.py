"""Runs the tests that the hub has ordered, in the background of the link, so that they outlast a broken stream."""

import asyncio
import logging
import time

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.fleet import messages
from nodevet.api.fleet import CANCEL_TEST
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import NodevetError
from nodevet.model import ActiveTestProgress, one_line

REMEMBERED = 16  # orders
WITHOUT_HUB = 300.0  # seconds after which the command has surely given up
log = logging.getLogger(__name__)


class OrderedTestRunner:
    """Works on the latest order. One that comes twice runs once, even if the agent has restarted in between."""

    def __init__(self, agent: Agent) -> None:
        self.state: pb.OrderedTestState | None = None  # until a hub has stored its end
        self._agent = agent
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._heard = time.monotonic()

    def next_change(self) -> asyncio.Event:
        return self._changed

    def take(self, order: pb.Order) -> None:
        current = self.state.order if self.state else None
        if order.verb == CANCEL_TEST:
            if current in order.words:
                self.cancel("the tests were cancelled")
        elif order.id != current:
            self.cancel("another order took its place")
            taken = self._agent.notes("hub").data.setdefault("tests", [])
            if order.id in taken:
                self._publish(pb.OrderedTestState(order=order.id, problem="the agent restarted during its tests"))
                return
            self.note_hub(heard=True)
            taken[:] = [*taken, order.id][-REMEMBERED:]
            self._publish(pb.OrderedTestState(order=order.id))
            self._tasks.add(task := asyncio.create_task(self._run(order)))
            task.add_done_callback(self._tasks.discard)

    def cancel(self, why: str) -> None:
        for task in self._tasks:
            if not task.cancelling():  # a second cancellation would cut short the wait for the test's programs
                task.cancel()
        if self.state and not _has_ended(self.state):
            self._publish(pb.OrderedTestState(order=self.state.order, problem=why))

    def note_stored(self, state: pb.OrderedTestState) -> None:
        if state is self.state and _has_ended(state):
            self.state = None

    def note_hub(self, *, heard: bool) -> None:
        """Gives the order up after a long time without a hub, which could not have told of its cancellation."""
        if heard:
            self._heard = time.monotonic()
        elif time.monotonic() - self._heard > WITHOUT_HUB:
            self.cancel("the agent had lost the hub")

    async def _run(self, order: pb.Order) -> None:
        def tell(state: pb.OrderedTestState) -> None:
            if self.state and self.state.order == order.id and not _has_ended(self.state):
                state.order = order.id
                self._publish(state)

        def on_progress(progress: ActiveTestProgress) -> None:
            tell(pb.OrderedTestState(progress=messages.encode_progress(progress)))

        by, reason = one_line(order.by, 64), one_line(order.reason) or "fleet test"
        try:
            await self._agent.ledger.apply(policy.advance)  # stores the order's id, in case a test crashes the node
            report = await self._agent.tester.run(
                tuple(order.words), by=by, reason=reason, seconds=order.seconds_left, on_progress=on_progress
            )
            tell(pb.OrderedTestState(report=messages.encode_report(report)))
        except NodevetError as error:
            tell(pb.OrderedTestState(problem=one_line(str(error)) or "the agent refused the order"))
        except Exception as error:  # the command must not wait for ever because of a bug of ours
            log.exception("the ordered tests failed")
            tell(pb.OrderedTestState(problem=one_line(f"the agent failed: {error!r}")))
        finally:
            tell(pb.OrderedTestState(problem="the agent stopped during its tests"))

    def _publish(self, state: pb.OrderedTestState) -> None:
        self.state = state
        self._changed.set()
        self._changed = asyncio.Event()


def _has_ended(state: pb.OrderedTestState) -> bool:
    return state.HasField("report") or bool(state.problem)

"""Keeps the hub told: heartbeats, the verdict, labels and events. It also asks for permits."""

import asyncio
import itertools
import random
import socket
import ssl

from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from nodevet import __version__
from nodevet.agent.core import Agent
from nodevet.agent.fleet import messages
from nodevet.agent.fleet.line import FIRST_PATIENCE, HubStream, Lost, dial
from nodevet.agent.fleet.orders import obey
from nodevet.agent.ledger import without_figures
from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet import NAME_CLASH, Disruption
from nodevet.api.hub_access import FleetOptions
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.errors import BadInput, StoreError
from nodevet.model import one_line
from nodevet.runtime.backoff import backoff
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

LONGEST_PAUSE = 15.0  # seconds between tries


def pause(failures: int, heartbeat: float, silent_after: float) -> float:
    """Spread from zero, so that a fleet that lost its hub at one moment doesn't return at one."""
    return backoff(failures, heartbeat, min(LONGEST_PAUSE, silent_after / 4), jitter=1)


class HubLink:
    def __init__(self, agent: Agent, options: FleetOptions) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._options = options
        self._line: HubStream | None = None
        self._trouble = "the hub has not been reached yet"
        self._failures = 0  # in a row
        self._silent_after = 2 * FIRST_PATIENCE
        self._told: object = None
        self._hub_in_trouble = self._name_clashes = False

    async def permit(self, action: Disruption) -> str:
        if not (line := self._line):
            return self._trouble
        try:  # with the verdict, by which the hub judges
            return one_line((await line.ask(permit_for=action, standing=self._news())).refusal)
        except (OSError, GRPCError, StreamTerminatedError, ProtocolError):
            return f"the hub at {line.where} did not answer"

    async def reconcile(self) -> None:
        hubs = random.sample(self._options.endpoint, len(self._options.endpoint))
        await asyncio.sleep(random.uniform(0, min(self._options.heartbeat, 1)))
        for where in itertools.cycle(hubs):
            # In a task of its own: a cancellation that comes just as the line breaks would be raised as `Lost`.
            async with asyncio.TaskGroup() as group:
                group.create_task(self._try(where))
            self._failures += 1
            if self._failures == len(hubs) + 1:  # a hub's restart is not worth a line in every node's history
                await self._ledger.record_event("hub-trouble", f"{self._trouble}; trying again")
            await asyncio.sleep(pause(self._failures - 1, self._options.heartbeat, self._silent_after))

    async def _try(self, where: Endpoint) -> None:
        try:
            await self._attend(where)
        except (Lost, BadInput, StoreError) as error:
            self._trouble = one_line(str(error))

    async def _attend(self, where: Endpoint) -> None:
        # Read afresh, so that renewed credentials need no reload.
        tls, headers = await in_thread(self._credentials) if where.host else (None, {})
        orders: asyncio.Queue[pb.Order] = asyncio.Queue()
        try:
            async with dial(where, tls, headers, self._silent_after / 2) as line, asyncio.TaskGroup() as group:
                group.create_task(line.listen(orders.put_nowait))
                cursor = await self._greet(line)
                group.create_task(self._obey(line, orders))
                await self._report(line, cursor)
        finally:
            self._line = None

    def _credentials(self) -> tuple[ssl.SSLContext, dict[str, str]]:
        return self._options.context("h2", self._agent.settings.agent.node), self._options.headers()

    async def _greet(self, line: HubStream) -> int:
        self._told = None
        hello = pb.Hello(node=self._ledger.verdict.node, version=__version__, boot_id=self._ledger.record.boot_id)
        hello.host = one_line(socket.gethostname(), 64)
        welcome = (await line.ask(hello=hello, standing=self._news())).welcome
        self._silent_after = max(welcome.silent_after, 0.4)
        self._line, line.patience = line, self._silent_after / 2
        told, self._failures = self._failures > len(self._options.endpoint), 0
        if told:
            await self._ledger.record_event("hub-reached", f"the hub at {line.where} answers")
        try:
            last = (await self._ledger.journal.after(welcome.cursor - 1))[:1] if welcome.cursor else []
        except StoreError:
            last = []
        put_back = any(e.id == welcome.cursor and abs(e.time.timestamp() - welcome.cursor_time) > 1e-3 for e in last)
        return 0 if put_back else welcome.cursor  # the hub drops those that it has

    async def _report(self, line: HubStream, cursor: int) -> None:
        loop, every = asyncio.get_running_loop(), min(self._options.heartbeat, self._silent_after / 4)
        due = loop.time() + random.uniform(0, every)
        while True:
            changed = self._ledger.next_change()
            try:
                events = await self._ledger.journal.after(cursor)
            except StoreError:  # the verdict must get through all the same
                events = []
            if (standing := self._news()) or events or loop.time() >= due:
                batch = messages.events(events)
                answer = await line.ask(standing=standing, events=batch)
                cursor, due = batch[-1].id if batch else cursor, loop.time() + every
                await self._record_remarks(line, answer)
            if not events:
                await set_or_after(changed, due - loop.time())

    async def _record_remarks(self, line: HubStream, answer: pb.HubMessage) -> None:
        """Puts what the hub says of itself and of our name into the history, when that changes."""
        if bool(answer.trouble) != self._hub_in_trouble:
            self._hub_in_trouble = bool(answer.trouble)
            if answer.trouble:
                await self._ledger.record_event("hub-trouble", one_line(f"the hub at {line.where} {answer.trouble}"))
            else:
                await self._ledger.record_event("hub-reached", f"the hub at {line.where} has its database back")
        if bool(answer.name_clash) != self._name_clashes:
            self._name_clashes = bool(answer.name_clash)
            if answer.name_clash:
                advice = "give each its own agent.node"
                await self._ledger.record_event(
                    NAME_CLASH, f"name clash at the hub: {one_line(answer.name_clash)}; {advice}"
                )
            else:
                await self._ledger.record_event(f"{NAME_CLASH}-ended", "no other agent reports under this name now")

    def _news(self) -> pb.Standing | None:
        verdict, labels = self._ledger.verdict, self._agent.labels()
        if self._told == (now := (without_figures(verdict), labels)):
            return None
        self._told = now
        return messages.standing(verdict, labels)

    async def _obey(self, line: HubStream, orders: asyncio.Queue[pb.Order]) -> None:
        while order := await orders.get():
            done = await asyncio.shield(obey(self._agent, order))
            await line.tell(done=done, standing=self._news())

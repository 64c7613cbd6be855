"""What the hub notifies people of, and its outbox, which all hubs of a fleet share."""

import asyncio
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import TypeVar

from msgspec.structs import replace

from nodevet.api.fleet import SILENT, Disruption, Permit
from nodevet.config.hosts import fold
from nodevet.hub.cause_groups import common_message
from nodevet.hub.core import Hub
from nodevet.hub.incidents import update_incidents
from nodevet.hub.records import INCIDENTS, NODES, PERMITS, Incident, NodeRecord, cause_of
from nodevet.hub.storage import RecordTable, Transaction
from nodevet.hub.storage.state import Changes
from nodevet.model import State
from nodevet.notify.notice import Kind, Notice, TopicDetails
from nodevet.notify.outbox import Outbox, Progress
from nodevet.notify.sending import NotifySetup
from nodevet.notify.topics import OpenTopics, Topic

TOLD, NOTICES, PROGRESS = RecordTable("told", Topic), RecordTable("notices", Notice), RecordTable("progress", Progress)
_NO_HEARTBEAT = TopicDetails(kind=Kind.SILENT, cause=SILENT, message="no heartbeat")
T = TypeVar("T")


def seconds_excused(node: NodeRecord, permit: Permit | None, now: datetime, return_within: float) -> float:
    """Returns for how much longer planned work, or a permitted reboot, explains that a node is out."""
    left = (node.maintenance.until - now).total_seconds() + return_within if node.maintenance else 0
    rebooting = (permit.expires - now).total_seconds() if permit and permit.action is Disruption.REBOOT else 0
    return max(0, left, rebooting if node.silent else 0)


def open_topics(
    nodes: Mapping[str, NodeRecord],
    incidents: Mapping[str, Incident],
    permits: Mapping[str, Permit],
    now: datetime,
    return_within: float,
) -> OpenTopics:
    covered: set[tuple[str, str]] = set()
    found = OpenTopics(ends_quietly=lambda details, name: name not in nodes or (details.cause, name) in covered)
    found.join_messages = common_message
    for each in incidents.values():
        details = TopicDetails(
            kind=Kind.INCIDENT, cause=each.cause, message=each.message, incident=each.id, shared=each.shared
        )
        details = replace(details, since=each.first, capped=fold(each.capped))
        for name in each.nodes:
            found.add(name, details)
            covered.add((each.cause, name))
    for name, node in nodes.items():
        if node.usable:
            continue
        if left := seconds_excused(node, permits.get(name), now, return_within):
            found.held.add(name)
            found.due = min(left, found.due or left)
        elif node.maintenance and not node.out_for_test:
            found.held.add(name)
            found.add(name, TopicDetails(kind=Kind.NOT_RETURNED, cause="maintenance", message=node.maintenance.reason))
        elif node.state == State.PENDING:
            found.held.add(name)
        else:
            if node.silent and (SILENT, name) not in covered:
                found.add(name, replace(_NO_HEARTBEAT, since=node.since))
            for fault in node.verdict.faults:
                if fault.stops_work and (cause := cause_of(fault), name) not in covered:
                    details = TopicDetails(kind=Kind.FAULT, cause=cause, message=fault.message, remedy=fault.remedy)
                    found.add(name, replace(details, since=fault.since))
    return found


class HubOutboxStore:
    source = "hub"

    def __init__(self, hub: Hub) -> None:
        self._store = hub.store
        self._options = hub.options
        self._topics_changed = asyncio.Event()
        self._outbox_changed = asyncio.Event()
        hub.store.listeners.append(self._wake)

    def now(self) -> datetime:
        return self._store.now()

    def open_topics(self) -> OpenTopics:
        view = self._store.view
        return open_topics(view[NODES], view[INCIDENTS], view[PERMITS], self.now(), self._options.return_within)

    def read(self) -> tuple[Mapping[str, Topic], Mapping[str, Notice], Mapping[str, Progress]]:
        return self._store.view[TOLD], self._store.view[NOTICES], self._store.view[PROGRESS]

    async def change(self, step: Callable[[Outbox], T]) -> T:
        return await self._store.change(lambda tx: step(_outbox(tx)))

    async def post(self, setup: NotifySetup) -> None:
        def step(tx: Transaction) -> None:
            update_incidents(tx, self._options)  # else only the end of this transaction would see a new one
            records = tx[NODES].copy(), tx[INCIDENTS].copy(), tx[PERMITS].copy()
            _outbox(tx).post(open_topics(*records, tx.now, self._options.return_within), self.source, setup, tx.now)

        await self._store.change(step)

    def next_topic_change(self) -> asyncio.Event:
        return self._topics_changed

    def next_outbox_change(self) -> asyncio.Event:
        return self._outbox_changed

    def _wake(self, changes: Changes) -> None:
        if changes.keys() & {NODES, INCIDENTS, PERMITS, TOLD}:
            self._topics_changed.set()
            self._topics_changed = asyncio.Event()
        if changes.keys() & {NOTICES, PROGRESS}:
            self._outbox_changed.set()
            self._outbox_changed = asyncio.Event()


def _outbox(tx: Transaction) -> Outbox:
    return Outbox(tx[TOLD], tx[NOTICES], tx[PROGRESS])

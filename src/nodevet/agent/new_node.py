"""Keeps a node with no stored state out until it has passed its tests, if `tests.new_nodes` asks for that."""

from nodevet.agent.core import Agent
from nodevet.agent.mirror import Mirror
from nodevet.model import NEW_NODE, Event
from nodevet.policy import returning
from nodevet.policy.due_tests import awaits_mirror

RESTORED = "restored"  # the code of the event that says that the mirror knew the node


class NewNodeCheck:
    """Tells a new node from a known one whose store was wiped. Make it before anything has changed the record."""

    def __init__(self, agent: Agent, mirror: Mirror) -> None:
        record = agent.ledger.record
        self._agent = agent
        self._ledger = agent.ledger
        self._mirror = mirror
        self._looks_new = not (record.boot_id or record.began or record.checks)
        self._first_event = agent.ledger.journal.published
        self._mirror_is_late = False  # it could not be read at the start
        self._held = False

    async def restore_or_hold(self) -> None:
        """Restores the mirror, and holds the node if that doesn't know it either."""
        await self._mirror.restore()
        self._mirror_is_late = awaits_mirror(self._ledger.record)
        wanted = self._looks_new and self._ledger.plan.tests_new_nodes and not self._ledger.plan.confined
        if wanted and not await self._events_since_restore():
            self._held = True
            await self._ledger.apply(returning.hold_new_node)

    async def settle(self) -> None:
        """Waits for a mirror whose file system comes late, and lets go of a node that only looked new."""
        if not self._mirror_is_late:
            return
        while awaits_mirror(self._ledger.record):
            await self._ledger.next_change().wait()
        self._agent.pool.refresh()  # only now can a poll tell that a part was replaced
        await self._agent.pool.catch_up()
        events = await self._events_since_restore() if self._held else []
        self._mirror_is_late = False
        # If the node had not passed its tests before the boot, the mirror has brought that fault back.
        if events and not any(event.code == NEW_NODE for event in events):
            await self._ledger.apply(returning.release_new_node)

    async def _events_since_restore(self) -> list[Event]:
        """The event of the mirror's restoring, and those that came with it. Empty if there was nothing to restore."""
        events, after = list[Event](), self._first_event
        while page := await self._ledger.journal.read_after(after):
            events += page
            after = page[-1].id
        restored = next((event for event in events if event.code == RESTORED), None)
        return [event for event in events if restored and event.id >= restored.id and event.time == restored.time]

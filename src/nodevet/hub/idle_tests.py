"""Permits for testing idle nodes. They have a limit of their own, and don't count against the brake's."""

from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from nodevet.hub.records import NODES
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import RecordTable, Transaction
from nodevet.model import Decision, Granted, Refused

HOLD_WITHIN = timedelta(seconds=30)


class IdleTestPermit(Struct, frozen=True):
    expires: datetime | None  # None once the node's hold has been seen; it then ends with that


TEST_PERMITS = RecordTable("test-permits", IdleTestPermit)  # by node


def request_permit(tx: Transaction, name: str, options: HubOptions) -> Decision:
    end_unused(tx)
    follow_holds(tx)
    permits, limit = tx[TEST_PERMITS], options.tests_at_once.of(len(tx[NODES]))
    if name not in permits and len(permits) >= limit:
        return Refused(f"the limit of {limit} idle nodes tested at once is reached")
    permits[name] = IdleTestPermit(tx.now + HOLD_WITHIN)
    return Granted()


def follow_holds(tx: Transaction) -> None:
    """Notes the holds that have come, and frees the permits of nodes whose holds have gone, or that are silent."""
    permits = tx[TEST_PERMITS]
    for name, node in tx.changes.get(NODES, {}).items():
        if not (permit := permits.get(name)):
            continue
        if node and node.being_tested:
            permits[name] = replace(permit, expires=None)
        elif not node or node.silent or not permit.expires:
            del permits[name]


def is_unused(permit: IdleTestPermit, now: datetime) -> bool:
    return permit.expires is not None and permit.expires <= now


def end_unused(tx: Transaction) -> None:
    """Frees the permits for which no hold has come."""
    for name, permit in tx[TEST_PERMITS].copy().items():
        if is_unused(permit, tx.now):
            del tx[TEST_PERMITS][name]

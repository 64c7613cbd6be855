"""Decides which nodes may go out on unproven evidence, under `max_out`. The others stay in service."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from nodevet.hub import incidents
from nodevet.hub.records import CLAIMS, INCIDENTS, NODES, PERMITS, Claim, NodeRecord, cause_of
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction, View
from nodevet.model import AGENT, OPERATOR, Fault
from nodevet.policy.proof import is_proof


class CapKeeper:
    """Keeps the table of claims true to the nodes' verdicts. Its `update` ends each transaction, so it is atomic."""

    def __init__(self, options: HubOptions) -> None:
        self._options = options
        self._began = False
        self._limit = 0  # by which the slots were last given

    def update(self, tx: Transaction) -> None:
        max_out = self._options.max_out
        if not self._began:  # the cap may have been turned on or off since the claims were stored
            tx.after_commit.append(partial(setattr, self, "_began", True))
            names = {*tx[NODES], *tx[CLAIMS]}
        elif max_out is None:
            return
        else:
            names = {*tx.changes.get(NODES, ()), *tx.changes.get(PERMITS, ())}
        claims, nodes, changed = tx[CLAIMS], tx[NODES], False
        for name in names:
            old, node = claims.get(name), nodes.get(name)
            if (new := _find_claim(tx, name, node, old) if node and max_out is not None else None) != old:
                claims[name], changed = new, True
        tx.causes_changed |= changed
        if max_out is None:
            return
        limit = max_out.of(len(nodes))
        if changed or limit != self._limit or not self._began or tx.changes.get(INCIDENTS):
            _give_slots(tx, limit, timedelta(seconds=self._options.incident_within))
            tx.after_commit.append(partial(setattr, self, "_limit", limit))


def find_reason_capped(source: Transaction | View, name: str, options: HubOptions) -> str | None:
    """Why the node must stay in service, with the command that takes it out. None if it may go out."""
    if options.max_out is None or not ((claim := source[CLAIMS].get(name)) and claim.capped):
        return None
    numbers = [each.id for each in source[INCIDENTS].values() if each.capping and each.cause in claim.causes]
    full = "as many nodes are out as the hub's max_out allows" if options.max_out.value else "the hub's max_out is 0"
    return f"{full}; to take it out: nodevet fleet agree {min(numbers)}" if numbers else full


def _find_claim(tx: Transaction, name: str, node: NodeRecord, old: Claim | None) -> Claim | None:
    """The node's claim, with the decision that it had. A node that is out for another reason has none."""
    faults = [fault for fault in node.verdict.faults if fault.stops_work or fault.capped]
    if not faults or not all(map(_is_cappable, faults)):
        return None
    if (maintenance := node.verdict.maintenance) and not maintenance.admits_jobs:
        return None
    causes: dict[str, datetime] = {}
    for fault in sorted(faults, key=lambda each: each.since):
        cause = cause_of(fault)
        causes.setdefault(cause, old.causes.get(cause, fault.since) if old else fault.since)
    obeys = all(fault.cappable for fault in faults)
    absent = node.silent and name not in tx[PERMITS]  # a reboot that we allowed is part of its repair
    return replace(old or Claim(causes=causes), causes=causes, obeys=obeys, absent=absent)


def _is_cappable(fault: Fault) -> bool:
    if fault.cappable is None:  # an agent of 0.1.0 doesn't say, so its code must do
        return fault.check not in (OPERATOR, AGENT) and not is_proof(fault.code, fault.remedy)
    return fault.cappable


def _give_slots(tx: Transaction, limit: int, within: timedelta) -> None:
    claims = tx[CLAIMS]
    agreed = incidents.Agreements(tx[INCIDENTS].values(), within)
    current = claims.copy()
    used, last = 0, max((claim.slot for claim in current.values()), default=0)
    for name, claim in _in_turn(current.items()):
        slot, capped = 0, False
        if agreed.cover(name, claim.causes):
            pass
        elif claim.absent:
            capped = claim.capped
        elif used < limit or not claim.obeys:
            used, last = used + 1, last + (not claim.slot)
            slot = claim.slot or last
        else:
            capped = True
        if (slot, capped) != (claim.slot, claim.capped):
            claims[name] = replace(claim, slot=slot, capped=capped)
            tx.causes_changed = True


def _in_turn(claims: Iterable[tuple[str, Claim]]) -> list[tuple[str, Claim]]:
    """First those that have a slot, then those that can't be capped, and then by the age of the fault."""

    def turn(item: tuple[str, Claim]) -> tuple[bool, int, bool, datetime, str]:
        name, claim = item
        return not claim.slot, claim.slot, claim.obeys, min(claim.causes.values()), name

    return sorted(claims, key=turn)

"""Lends healthy hosts to an autoscaler, one lease a host. Only a lease that never joined ends by itself."""

import secrets
from collections import Counter
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from nodevet.api.fleet import CLIQUE
from nodevet.api.leases import HostReport, Lease, LeaseRequest, Leases, Phase, pool_named
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.hub import history
from nodevet.hub.records import NODES
from nodevet.hub.storage import RecordTable, Transaction, View
from nodevet.model import one_line

LONGEST_WAIT = 15.0  # seconds that a report waits for news
OFFER_LASTS = timedelta(seconds=45)
COOLDOWN = timedelta(minutes=5)  # of a host on which Ray never started; others are leased first


class HostOffer(Struct, frozen=True, kw_only=True):
    pool: str
    until: datetime
    obstacle: str = ""
    rests_until: datetime | None = None
    latest: tuple[str, int] = ("", 0)  # report


OFFERS, LEASES = RecordTable("offers", HostOffer), RecordTable("leases", Lease)  # both by host


def leases_of(source: View | Transaction, pool: str) -> tuple[Lease, ...]:
    return tuple(lease for lease in source[LEASES].values() if lease.pool == pool_named(pool))


def record_report(tx: Transaction, report: HostReport) -> None:
    host, pool = report.host.lower(), pool_named(report.pool)
    lease, old = tx[LEASES].get(host), tx[OFFERS].get(host)
    if old and old.pool != pool and old.until > tx.now:
        raise BadInput(f"{host} is in the pool {old.pool}, until its supervisor has been gone for a minute")
    if old and old.latest[0] == report.sender and old.latest[1] > report.number:
        return
    stale = bool(report.lease) and not (lease and lease.id == report.lease)
    obstacle = one_line(report.obstacle) or ("it is ending a worker" if stale else "")
    offer = HostOffer(
        pool=pool, until=tx.now + OFFER_LASTS, obstacle=obstacle, latest=(report.sender[:64], report.number)
    )
    tx[OFFERS][host] = replace(offer, rests_until=old.rests_until) if old else offer
    if not lease or stale:
        return
    # A supervisor that has restarted holds no lease, and its worker has gone with it.
    if report.phase is Phase.ENDED or lease.pool != pool or (not report.lease and lease.phase is not Phase.WAITING):
        _end(tx, lease, one_line(report.obstacle) or "its worker has ended")
    elif report.lease:
        since = tx.now if lease.phase is Phase.JOINED and report.phase is not Phase.JOINED else lease.since
        address = one_line(report.address, 64) or lease.address
        tx[LEASES][host] = replace(lease, phase=report.phase, address=address, since=since)


def take(tx: Transaction, request: LeaseRequest) -> Leases:
    pool, wanted = pool_named(request.pool), set(hosts.expand(request.hosts)) if request.hosts else None
    if not 1 <= request.count <= 10_000 or not 1 <= request.within <= 86400:
        raise BadInput("count must be from 1 to 10,000, and within from a second to a day")
    offers = {h: o for h, o in tx[OFFERS].copy().items() if o.pool == pool and (wanted is None or h in wanted)}
    reasons = {host: _find_obstacle(tx, host, offer) for host, offer in offers.items()}
    free = [host for host, why in reasons.items() if not why]
    leases = []
    for host in _rank_hosts(tx, pool, free, request.count)[: request.count]:
        name = f"{host}-{secrets.token_hex(4)}"
        lease = Lease(id=name, pool=pool, host=host, within=request.within, since=tx.now)
        lease = replace(lease, tags=request.tags, resources=request.resources, labels=request.labels)
        leases.append(lease)
        tx[LEASES][host] = lease
        history.record_action(tx, host, "leased", f"leased to {pool}, as {name}")
    why = ", ".join(f"{count} {reason}" for reason, count in Counter(filter(None, reasons.values())).items())
    shortage = f"the pool {pool} had {len(free)} free hosts of {request.count} wanted: {why or 'no other is in it'}"
    return Leases(leases=tuple(leases), shortage=shortage if len(leases) < request.count else "")


def tag(tx: Transaction, request: LeaseRequest) -> Leases:
    for lease in leases_of(tx, request.pool):
        if lease.id in request.ids:
            tx[LEASES][lease.host] = replace(lease, tags=lease.tags | request.tags)
    return Leases(leases=leases_of(tx, request.pool))


def end(tx: Transaction, request: LeaseRequest) -> Leases:
    for lease in leases_of(tx, request.pool):
        if lease.id in request.ids:
            _end(tx, lease, "the autoscaler terminated it")
    return Leases(leases=leases_of(tx, request.pool))


def is_overdue(lease: Lease, now: datetime) -> bool:
    return lease.phase is not Phase.JOINED and (now - lease.since).total_seconds() > lease.within


def expire(tx: Transaction, pool: str) -> None:
    for lease in leases_of(tx, pool):
        if is_overdue(lease, tx.now):
            _end(tx, lease, f"Ray had not joined after {lease.within:g}s, at {lease.phase}")


def _end(tx: Transaction, lease: Lease, why: str) -> None:
    """Ends a lease. The host is not free until its supervisor says so: it may be frozen, or cut off."""
    del tx[LEASES][lease.host]
    rest = tx.now + COOLDOWN if lease.phase is not Phase.JOINED else tx.now
    tx[OFFERS][lease.host] = replace(tx[OFFERS][lease.host], obstacle="it is ending a worker", rests_until=rest)
    history.record_action(tx, lease.host, "lease-ended", f"{lease.id} has ended: {why}")


def _find_obstacle(tx: Transaction, host: str, offer: HostOffer) -> str | None:
    node = tx[NODES].get(host)  # a host with only a health script has no agent
    if host in tx[LEASES]:
        return "leased"
    if offer.until < tx.now or (node and node.silent):
        return "silent"
    return "not fit" if offer.obstacle or (node and not node.usable) else None


def _rank_hosts(tx: Transaction, pool: str, free: list[str], count: int) -> list[str]:
    """Sorts free hosts by clique: first that with most of the pool's workers, then the smallest that fits all.

    If none fits all, the largest comes first.
    """

    def clique(host: str) -> str:
        return node.labels.get(CLIQUE, "") if (node := tx[NODES].get(host)) else ""

    used, room = Counter(clique(lease.host) for lease in leases_of(tx, pool)), Counter(map(clique, free))

    def rank(host: str) -> tuple[object, ...]:
        name, rests = clique(host), tx[OFFERS][host].rests_until
        fit = room[name] if room[name] >= count else len(free) * 2 - room[name]
        cooling_down = bool(rests and rests > tx.now)
        return cooling_down, not name, -used[name], fit, name, rests.timestamp() if rests else 0, host

    return sorted(free, key=rank)

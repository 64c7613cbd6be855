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
from nodevet.hub.storage import Shelf, Turn, View
from nodevet.model import one_line

LONGEST_WAIT = 15.0  # seconds that a report waits for news
OFFER_LASTS = timedelta(seconds=45)
REST = timedelta(minutes=5)  # of a host on which Ray never started; others are leased first


class HostOffer(Struct, frozen=True, kw_only=True):
    pool: str
    until: datetime
    obstacle: str = ""
    rests_until: datetime | None = None
    latest: tuple[str, int] = ("", 0)  # report


OFFERS, LEASES = Shelf("offers", HostOffer), Shelf("leases", Lease)  # both by host


def of_pool(source: View | Turn, pool: str) -> tuple[Lease, ...]:
    return tuple(lease for lease in source[LEASES].values() if lease.pool == pool_named(pool))


def report(turn: Turn, said: HostReport) -> None:
    host, pool = said.host.lower(), pool_named(said.pool)
    lease, old = turn[LEASES].get(host), turn[OFFERS].get(host)
    if old and old.pool != pool and old.until > turn.now:
        raise BadInput(f"{host} is in the pool {old.pool}, until its supervisor has been gone for a minute")
    if old and old.latest[0] == said.sender and old.latest[1] > said.number:
        return
    stale = bool(said.lease) and not (lease and lease.id == said.lease)
    obstacle = one_line(said.obstacle) or ("it is ending a worker" if stale else "")
    offer = HostOffer(
        pool=pool, until=turn.now + OFFER_LASTS, obstacle=obstacle, latest=(said.sender[:64], said.number)
    )
    turn[OFFERS][host] = replace(offer, rests_until=old.rests_until) if old else offer
    if not lease or stale:
        return
    # A supervisor that has restarted holds no lease, and its worker has gone with it.
    if said.phase is Phase.ENDED or lease.pool != pool or (not said.lease and lease.phase is not Phase.WAITING):
        _end(turn, lease, one_line(said.obstacle) or "its worker has ended")
    elif said.lease:
        since = turn.now if lease.phase is Phase.JOINED and said.phase is not Phase.JOINED else lease.since
        address = one_line(said.address, 64) or lease.address
        turn[LEASES][host] = replace(lease, phase=said.phase, address=address, since=since)


def take(turn: Turn, wish: LeaseRequest) -> Leases:
    pool, wanted = pool_named(wish.pool), set(hosts.expand(wish.hosts)) if wish.hosts else None
    if not 1 <= wish.count <= 10_000 or not 1 <= wish.within <= 86400:
        raise BadInput("count must be from 1 to 10,000, and within from a second to a day")
    offers = {h: o for h, o in turn[OFFERS].copy().items() if o.pool == pool and (wanted is None or h in wanted)}
    reasons = {host: _unavailable(turn, host, offer) for host, offer in offers.items()}
    free = [host for host, why in reasons.items() if not why]
    terms = {"tags": wish.tags, "resources": wish.resources, "labels": wish.labels}
    leases = []
    for host in _best(turn, pool, free, wish.count)[: wish.count]:
        name = f"{host}-{secrets.token_hex(4)}"
        leases.append(
            lease := replace(Lease(id=name, pool=pool, host=host, within=wish.within, since=turn.now), **terms)
        )
        turn[LEASES][host] = lease
        history.tell(turn, host, "leased", f"leased to {pool}, as {name}")
    why = ", ".join(f"{count} {reason}" for reason, count in Counter(filter(None, reasons.values())).items())
    shortage = f"the pool {pool} had {len(free)} free hosts of {wish.count} wanted: {why or 'no other is in it'}"
    return Leases(leases=tuple(leases), shortage=shortage if len(leases) < wish.count else "")


def tag(turn: Turn, wish: LeaseRequest) -> Leases:
    for lease in of_pool(turn, wish.pool):
        if lease.id in wish.ids:
            turn[LEASES][lease.host] = replace(lease, tags=lease.tags | wish.tags)
    return Leases(leases=of_pool(turn, wish.pool))


def end(turn: Turn, wish: LeaseRequest) -> Leases:
    for lease in of_pool(turn, wish.pool):
        if lease.id in wish.ids:
            _end(turn, lease, "the autoscaler terminated it")
    return Leases(leases=of_pool(turn, wish.pool))


def overdue(lease: Lease, now: datetime) -> bool:
    return lease.phase is not Phase.JOINED and (now - lease.since).total_seconds() > lease.within


def expire(turn: Turn, pool: str) -> None:
    for lease in of_pool(turn, pool):
        if overdue(lease, turn.now):
            _end(turn, lease, f"Ray had not joined after {lease.within:g}s, at {lease.phase}")


def _end(turn: Turn, lease: Lease, why: str) -> None:
    """The host is not free until its supervisor says so: it may be frozen, or cut off."""
    del turn[LEASES][lease.host]
    rest = turn.now + REST if lease.phase is not Phase.JOINED else turn.now
    turn[OFFERS][lease.host] = replace(turn[OFFERS][lease.host], obstacle="it is ending a worker", rests_until=rest)
    history.tell(turn, lease.host, "lease-ended", f"{lease.id} has ended: {why}")


def _unavailable(turn: Turn, host: str, offer: HostOffer) -> str:
    node = turn[NODES].get(host)  # a host with only a health script has no agent
    if host in turn[LEASES]:
        return "leased"
    if offer.until < turn.now or (node and node.silent):
        return "silent"
    return "not fit" if offer.obstacle or (node and not node.usable) else ""


def _best(turn: Turn, pool: str, free: list[str], count: int) -> list[str]:
    """In the clique that has most of the pool's workers; else in the smallest that fits all; else the largest."""

    def clique(host: str) -> str:
        return node.labels.get(CLIQUE, "") if (node := turn[NODES].get(host)) else ""

    used, room = Counter(clique(lease.host) for lease in of_pool(turn, pool)), Counter(map(clique, free))

    def rank(host: str) -> tuple[object, ...]:
        name, rests = clique(host), turn[OFFERS][host].rests_until
        fit = room[name] if room[name] >= count else len(free) * 2 - room[name]
        return (
            bool(rests and rests > turn.now),
            not name,
            -used[name],
            fit,
            name,
            rests.timestamp() if rests else 0,
            host,
        )

    return sorted(free, key=rank)

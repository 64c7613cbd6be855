"""The JSON API for pools and their leases."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.leases import HostReport, LeaseRequest, Leases, pool_named
from nodevet.errors import BadInput
from nodevet.hub import pools
from nodevet.hub.core import Hub
from nodevet.hub.nodes import NAME
from nodevet.hub.pools import LEASES
from nodevet.hub.server import http
from nodevet.hub.storage import Changes
from nodevet.runtime.waiting import set_or_after

SETTLE = 60.0  # seconds that hosts get to join, or to say so, when the hub or the head has been away


class LeaseApi:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._watched: dict[str, tuple[float, float]] = {}  # since when, and when last, each pool was asked after
        self._waiting: dict[str, asyncio.Event] = {}
        hub.store.listeners.append(self._wake)

    def routes(self) -> list[Route]:
        steps = {"take": pools.take, "tag": pools.tag, "end": pools.end}
        return [
            Route("/api/v1/leases", self._list),
            Route("/api/v1/leases/report", self._report, methods=["POST"]),
            *(Route(f"/api/v1/leases/{v}", partial(self._change, step), methods=["POST"]) for v, step in steps.items()),
        ]

    async def _list(self, request: Request) -> Response:
        hub, pool = http.hub_for_reader(request), request.query_params.get("pool", "")
        began, last = self._watched.get(pool := pool_named(pool), (0.0, -SETTLE))
        began = began if (clock := time.monotonic()) - last < SETTLE else clock
        leases = pools.leases_of(hub.view, pool)
        self._watched |= {pool: (began, clock)} if leases else {}
        overdue = [lease for lease in leases if pools.is_overdue(lease, hub.store.now())]
        if any(clock - began > min(lease.within, SETTLE) for lease in overdue):
            await hub.store.change(partial(pools.expire, pool=pool))
        # In a transaction, so that it has what another hub did a moment ago.
        return http.json(Leases(leases=await hub.store.change(partial(pools.leases_of, pool=pool))))

    async def _change(self, step: Callable[..., Leases], request: Request) -> Response:
        http.principal(request).require_operator()
        body = await http.read_body(request, LeaseRequest)
        return http.json(await self._hub.store.change(partial(step, request=body)))

    async def _report(self, request: Request) -> Response:
        principal, hub = http.principal(request), self._hub
        report = await http.read_body(request, HostReport)
        if not NAME.fullmatch(host := report.host.lower()):
            raise BadInput(f"{report.host[:80]!r} is not a node's name")
        principal.require_node(host)
        await hub.store.change(partial(pools.record_report, report=report))
        lease = hub.view[LEASES].get(host)
        if (lease.id if lease else "") == report.lease:
            await set_or_after(self._waiting.setdefault(host, asyncio.Event()), min(report.wait, pools.LONGEST_WAIT))
        return http.json(Leases(leases=tuple(filter(None, [hub.view[LEASES].get(host)]))))

    def _wake(self, changes: Changes) -> None:
        for host in changes.get(LEASES, {}):
            if event := self._waiting.pop(host, None):
                event.set()

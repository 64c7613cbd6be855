"""The JSON API."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from nodevet.api.fleet import FleetStatus, OperatorNote, OperatorRequest
from nodevet.api.leases import HostReport, LeaseRequest, Leases, pool_named
from nodevet.config.times import parse_time
from nodevet.errors import BadInput
from nodevet.hub import cliques, history, notes, pools, status
from nodevet.hub.core import COMMANDS, Hub
from nodevet.hub.nodes import NAME
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.server import http
from nodevet.hub.server.notes_api import with_notes
from nodevet.hub.storage import Changes
from nodevet.model import one_line
from nodevet.runtime.waiting import set_or_after

SETTLE = 60.0  # seconds that hosts get to join, or to say so, when the hub or the head has been away


async def _status(request: Request) -> Response:
    hub, query = http.hub_for_reader(request), request.query_params
    names = status.select(hub.view, query["hosts"]) if query.get("hosts") else None
    guest = http.principal(request).guest
    summary = status.summary(hub.store, hub.view, hub.options, names, guest=guest)
    if query.get("nodes") in ("false", "0"):
        return http.json(summary)
    nodes = [hub.view[NODES][name] for name in sorted(names or hub.view[NODES])]
    noted = notes.notes_of(hub.view, names or hub.view[NODES], guest=guest)
    return StreamingResponse(_with_nodes(summary, nodes, noted, guest=guest), media_type="application/json")


async def _with_nodes(
    summary: FleetStatus, nodes: Sequence[NodeRecord], noted: Mapping[str, tuple[OperatorNote, ...]], *, guest: bool
) -> AsyncIterator[bytes]:
    """In pieces: a large fleet is tens of megabytes. `nodes` is the summary's last key."""
    yield msgspec.json.encode(summary).removesuffix(b"]}")
    for start in range(0, len(nodes), 100):
        piece = nodes[start : start + 100]
        shown = [status.node_status(node, guest=guest, notes=noted.get(node.verdict.node, ())) for node in piece]
        yield b"," * bool(start) + msgspec.json.encode(shown)[1:-1]
        await asyncio.sleep(0)
    yield b"]}"


async def _history(request: Request) -> Response:
    hub, query = http.hub_for_reader(request), request.query_params
    since, until = (parse_time(query[key], hub.store.now()) if query.get(key) else None for key in ("since", "until"))
    if since and until and since > until:
        raise BadInput("since is later than until")
    names, after = status.select_for_history(hub.view, query.get("hosts", "")), query.get("after", "")
    jobs = query.get("jobs") not in ("false", "0")
    read = partial(history.read_page, nodes=names, since=since, until=until, after=after, jobs=jobs)
    page = await hub.store.read(read)
    principal = http.principal(request)
    return http.json(status.public_history(page, principal.name) if principal.guest else page)


async def _lemons(request: Request) -> Response:
    ranking = await http.hub_for_reader(request).ranker.ranking()
    return http.json(with_notes(request, ranking, (lemon.node for lemon in ranking.lemons)))


async def _cliques(request: Request) -> Response:
    view = http.hub_for_reader(request).view
    return http.json(with_notes(request, cliques.list_cliques(view), view[NODES]))


async def _welcome(request: Request) -> Response:
    http.principal(request).require_node(node := one_line(request.query_params.get("node", "")).lower())
    return http.json({"schema": 1, "node": node})


async def _command(verb: str, request: Request) -> Response:
    (principal := http.principal(request)).require_operator()
    command = await http.read_body(request, OperatorRequest)
    by = await principal.local.name() if principal.local else principal.name
    return http.json(await http.hub_of(request).command(verb, command, by))


class LeaseApi:
    """The routes for pools and their leases."""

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
        lease = hub.view[pools.LEASES].get(host)
        if (lease.id if lease else "") == report.lease:
            await set_or_after(self._waiting.setdefault(host, asyncio.Event()), min(report.wait, pools.LONGEST_WAIT))
        return http.json(Leases(leases=tuple(filter(None, [hub.view[pools.LEASES].get(host)]))))

    def _wake(self, changes: Changes) -> None:
        for host in changes.get(pools.LEASES, {}):
            if event := self._waiting.pop(host, None):
                event.set()


ROUTES = [
    Route("/api/v1/status", _status),
    Route("/api/v1/history", _history),
    Route("/api/v1/lemons", _lemons),
    Route("/api/v1/cliques", _cliques),
    Route("/api/v1/welcome", _welcome),
    *(Route(f"/api/v1/{verb}", partial(_command, verb), methods=["POST"]) for verb in COMMANDS),
]

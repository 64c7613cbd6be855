"""The routes through which `fleet test` runs tests on many nodes."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.fleet_tests import FleetNorms, RunName, RunRequest, RunState, RunStep
from nodevet.hub import ordered_tests
from nodevet.hub.server import http
from nodevet.runtime.threads import in_thread


async def _begin(request: Request) -> Response:
    (principal := http.principal(request)).require_operator()
    body = await http.read_body(request, RunRequest)
    by = await principal.local.name() if principal.local else principal.name
    return http.json(await http.hub_of(request).store.change(partial(ordered_tests.begin, request=body, by=by)))


async def _step(request: Request) -> Response:
    http.principal(request).require_operator()
    hub, body = http.hub_of(request), await http.read_body(request, RunStep)
    tests = await hub.store.change(partial(ordered_tests.take_step, step=body, silent_after=hub.options.silent_after))
    return http.json(await in_thread(partial(ordered_tests.describe, tests)))


async def _norms(request: Request) -> Response:
    http.principal(request).require_operator()
    hub = http.hub_of(request)
    now = await hub.store.change(lambda _: hub.store.now())  # so that it has what other hubs stored a moment ago
    return http.json(FleetNorms(norms=dict(await hub.measurements.norms(as_of=now))))


async def _end(request: Request) -> Response:
    http.principal(request).require_operator()
    body = await http.read_body(request, RunName)
    await http.hub_of(request).store.change(partial(ordered_tests.end, run=body.run))
    return http.json(RunState())


ROUTES = [
    Route("/api/v1/tests/begin", _begin, methods=["POST"]),
    Route("/api/v1/tests/step", _step, methods=["POST"]),
    Route("/api/v1/tests/norms", _norms),
    Route("/api/v1/tests/end", _end, methods=["POST"]),
]

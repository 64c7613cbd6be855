"""The routes for how nodes differ from their peers, and for the GPUs' histories."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.api.insights import GpuHistories
from nodevet.errors import BadInput
from nodevet.hub import differences, parts, status
from nodevet.hub.records import NODES
from nodevet.hub.server import http
from nodevet.model import one_line
from nodevet.runtime.threads import in_thread

SUGGESTIONS = 5


async def _diff(request: Request) -> Response:
    hub, hosts = http.hub_for_reader(request), request.query_params.get("hosts")
    names = status.select(hub.view, hosts) if hosts else None
    # In a thread, on a copy, so that a large fleet's heartbeats don't wait for it.
    compare = partial(differences.compare_nodes, dict(hub.view[NODES]), names, guest=http.principal(request).guest)
    return http.json(await in_thread(compare))


async def _gpus(request: Request) -> Response:
    view, serial = http.hub_for_reader(request).view, request.query_params.get("serial", "").strip()
    if not serial:
        return http.json(GpuHistories(gpus=parts.returned_gpus(view)))
    if found := parts.history_of(view, serial):
        return http.json(GpuHistories(gpus=found))
    similar = ", ".join(dict.fromkeys(gpu.name for gpu in parts.search_gpus(view, serial, SUGGESTIONS)))
    advice = f"; did you mean {similar}?" if similar else ""
    raise BadInput(f"the hub has seen no GPU with the serial number or UUID {one_line(serial, 100)!r}{advice}")


ROUTES = [Route("/api/v1/diff", _diff), Route("/api/v1/gpus", _gpus)]

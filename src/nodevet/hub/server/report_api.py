"""The route for the report."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.hub.report.reporter import make_report
from nodevet.hub.server import http


async def _report(request: Request) -> Response:
    hub = http.hub_for_reader(request)
    return http.json(await make_report(hub, request.query_params, guest=http.principal(request).guest))


ROUTES = [Route("/api/v1/report", _report)]

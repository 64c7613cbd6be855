"""The JSON API's lemons and cliques."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from nodevet.hub import cliques
from nodevet.hub.server import http


async def _lemons(request: Request) -> Response:
    return http.json(await http.reading(request).ranker.ranking())


async def _cliques(request: Request) -> Response:
    return http.json(cliques.survey(http.reading(request).view))


ROUTES = [Route("/api/v1/lemons", _lemons), Route("/api/v1/cliques", _cliques)]

"""The report, on the page."""

from starlette.routing import Route

ROUTES: list[Route] = []

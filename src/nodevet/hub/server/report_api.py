"""The routes for the report."""

from starlette.routing import Route

ROUTES: list[Route] = []

"""The routes for the inventory."""

from starlette.routing import Route

ROUTES: list[Route] = []

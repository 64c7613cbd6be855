"""The routes for the notes."""

from starlette.routing import Route

ROUTES: list[Route] = []

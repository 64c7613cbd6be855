"""What all routes share: who is asking, JSON, and errors."""

import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from nodevet.api.wire import from_json
from nodevet.errors import BadInput, NotPermitted, StoreError
from nodevet.hub.core import Hub
from nodevet.hub.server.access import Principal, Unauthenticated

MAX_BODY = 1 << 20
STATUSES = {Unauthenticated: 401, NotPermitted: 403, BadInput: 400, StoreError: 503}
T = TypeVar("T")


def hub_of(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


def principal(request: Request, token: str = "") -> Principal:
    """Authenticates a request. `token` is used if it has no `Authorization` header."""
    found: Principal = request.state.connection.authenticate(request.headers.get("authorization") or token)
    # Through a tunnel to the socket, a site that points its own name at 127.0.0.1 could read the fleet.
    name = request.headers.get("host", "").lower().partition(":")[0]
    if found.local and "." in name and not re.fullmatch(r"[\d.]+|.*\.localhost", name):
        raise NotPermitted("on the socket, the request's Host must be localhost, an address or a name with no dot")
    return found


def hub_for_reader(request: Request) -> Hub:
    principal(request).require_reader()
    return hub_of(request)


async def read_body(request: Request, into: type[T]) -> T:
    # A tunnel to the socket makes a browser an operator, and any site could then post through it.
    if "origin" in request.headers:
        raise NotPermitted("web pages may not change the fleet")
    data = b""
    async for chunk in request.stream():
        if len(data := data + chunk) > MAX_BODY:
            raise BadInput("a request may have at most 1 MiB")
    try:
        return from_json(data or b"{}", into)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"the request's JSON is wrong: {error}") from None


def json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, {"cache-control": "no-store"}, "application/json")


async def error_response(request: Request, error: Exception) -> Response:
    return json({"error": str(error)}, next(STATUSES[kind] for kind in STATUSES if isinstance(error, kind)))

"""A small, typed, blocking client of the hub's JSON API."""

import contextlib
import http.client
import socket
import ssl
from collections.abc import Iterator
from datetime import datetime
from typing import TypeVar
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from nodevet.api.endpoint import Endpoint
from nodevet.api.fleet import FleetStatus, History, NodeEvent, NoteRequest, Notes, OperatorRequest, Receipt
from nodevet.api.hub_access import FleetOptions
from nodevet.api.insights import Cliques, Lemons
from nodevet.api.wire import from_json
from nodevet.errors import BadInput, NoAnswer, NodevetError, NotPermitted, TimedOut, Unreachable, reason_of

T = TypeVar("T")


class _HubWithoutDatabase(Unreachable):
    """The hub has lost its database."""


class NoSuchRoute(Unreachable):
    """The hub is too old for this request, or is no hub."""


_ERRORS: dict[int, type[NodevetError]] = {400: BadInput, 503: _HubWithoutDatabase, 401: NotPermitted, 403: NotPermitted}


class _ErrorBody(msgspec.Struct):
    error: str


class HubClient:
    """A client of the first hub that it can reach.

    Calls raise `Unreachable`, `TimedOut`, `NotPermitted` or `BadInput`.
    """

    def __init__(self, options: FleetOptions | None = None, *, node: str = "", timeout: float = 30) -> None:
        self.options = options or FleetOptions()
        self.timeout = timeout
        self._node = node

    def status(self, hosts: str = "", *, nodes: bool = True) -> FleetStatus:
        """Returns the fleet's status. Without `nodes` it is only the summary, which is quick for any fleet."""
        query = {"hosts": hosts, "nodes": str(nodes).lower()}
        status = self.get("status", FleetStatus, **query)
        for where in self.options.endpoint[1:]:  # another hub may still have the database
            if status.trouble:
                other = HubClient(replace(self.options, endpoint=(where,)), node=self._node, timeout=self.timeout)
                with contextlib.suppress(NodevetError):
                    status = status if (answer := other.get("status", FleetStatus, **query)).trouble else answer
        return status

    def history(
        self, hosts: str = "", since: datetime | None = None, until: datetime | None = None, *, jobs: bool = True
    ) -> Iterator[NodeEvent]:
        """Yields the stored events, oldest first. A time with no zone is local.

        Without `jobs`, the events of type `job` are left out, unless the hub is of 0.1.0.
        """
        span = {key: time.astimezone().isoformat() for key, time in (("since", since), ("until", until)) if time}
        span["jobs"], page = "" if jobs else "false", None
        while not page or page.next:
            page = self.get("history", History, hosts=hosts, after=page.next if page else "", **span)
            yield from page.events

    def lemons(self) -> Lemons:
        return self.get("lemons", Lemons)

    def cliques(self) -> Cliques:
        return self.get("cliques", Cliques)

    def notes(self, hosts: str = "", *, strict: bool = True) -> Notes:
        """Returns the operators' notes on these nodes, or on all. If `strict`, an unknown node is an error."""
        return self.get("notes", Notes, hosts=hosts, strict="" if strict else "false")

    def change_notes(self, request: NoteRequest) -> Receipt:
        """Adds a note to nodes, or removes some of their notes."""
        return self.post("notes", request, Receipt)

    def command(self, verb: str, command: OperatorRequest) -> Receipt:
        """Sends an operator's `silence`, `clear`, `maintenance`, `pause`, `resume`, `agree` or `forget`."""
        return self.post(verb, command, Receipt, self.timeout + command.wait)

    def get(self, path: str, into: type[T], **query: str) -> T:
        given = {key: value for key, value in query.items() if value}
        return self._call("GET", f"{path}?{urlencode(given, errors='replace')}", None, into, self.timeout)

    def post(self, path: str, body: object, into: type[T], timeout: float | None = None) -> T:
        try:
            data = msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise BadInput("an argument has bytes that are not UTF-8") from None
        return self._call("POST", path, data, into, timeout or self.timeout)

    def _call(self, method: str, path: str, body: bytes | None, into: type[T], timeout: float) -> T:
        *others, last = self.options.endpoint
        for where in others:
            try:
                link = self._open(where, timeout)
            except NoAnswer:
                continue
            # Any other failure may have come after the change was made, so the request is not sent again.
            with contextlib.suppress(_HubWithoutDatabase):
                return self._exchange(where, link, method, path, body, into)
        return self._exchange(last, self._open(last, timeout), method, path, body, into)

    def _exchange(
        self, where: Endpoint, link: socket.socket, method: str, path: str, body: bytes | None, into: type[T]
    ) -> T:
        with contextlib.closing(http.client.HTTPConnection(where.host or "localhost", where.port)) as connection:
            connection.sock = link
            headers = {"content-type": "application/json", **(self.options.headers() if where.host else {})}
            with _explained_errors(where):
                connection.request(method, f"/api/v1/{path}", body, headers)
                response = connection.getresponse()
                data = response.read()
        if response.status == 404:
            raise NoSuchRoute(f"{where} has no /api/v1/{path}: it is a hub that is too old for this, or no hub")
        try:
            if response.status == 200:
                return from_json(data, into)
            raise _ERRORS.get(response.status, Unreachable)(from_json(data, _ErrorBody).error)
        except msgspec.DecodeError:
            raise Unreachable(f"{where} answered {response.status}, but not as a hub does") from None

    def _open(self, where: Endpoint, timeout: float) -> socket.socket:
        context = self.options.context("http/1.1", self._node) if where.host else None
        with _explained_errors(where), contextlib.ExitStack() as stack:
            if context:
                link = stack.enter_context(socket.create_connection((where.host, where.port), min(self.timeout, 10)))
                link = context.wrap_socket(link, server_hostname=where.host)
            else:
                link = stack.enter_context(socket.socket(socket.AF_UNIX))
                link.settimeout(self.timeout)
                link.connect(where.path)
            link.settimeout(timeout)
            stack.pop_all()
            return link


@contextlib.contextmanager
def _explained_errors(where: Endpoint) -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        raise explain(where, error) from None


def explain(where: Endpoint, error: Exception) -> NodevetError:
    if isinstance(error, TimeoutError):
        return TimedOut(f"the hub at {where} did not answer in time")
    if isinstance(error, ssl.SSLCertVerificationError):
        return NotPermitted(f"the hub at {where} is not trusted: {error.verify_message}; check fleet.ca and its name")
    if isinstance(error, PermissionError):
        return NotPermitted(f"this user may not open {where}")
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return Unreachable(f"no hub listens at {where}; start one with `nodevet hub`, or name it with fleet.endpoint")
    return Unreachable(f"lost the hub at {where}: {reason_of(error)}")

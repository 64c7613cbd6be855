"""The gRPC service `nodevet.v1.Hub`."""

import asyncio
from collections.abc import AsyncIterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from grpclib.const import Cardinality, Handler
from grpclib.server import Stream
from msgspec.structs import asdict

from nodevet.api.protobuf import time_of, to_message
from nodevet.api.serving.grpc import Service, grpc_errors
from nodevet.api.v1 import agent_pb2
from nodevet.api.v1 import hub_pb2 as pb
from nodevet.hub import history, status
from nodevet.hub.core import Hub
from nodevet.hub.records import NODES
from nodevet.hub.server.access import CURRENT, Principal
from nodevet.hub.server.agent_streams import AgentStreams, NodeStream
from nodevet.hub.server.slimming import slim_down

_ATTEND = "/nodevet.v1.Hub/Attend"
_READER: ContextVar[Principal] = ContextVar("reader")


class HubService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["Hub"]

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._streams = AgentStreams(hub)

    def __mapping__(self) -> dict[str, Handler]:
        mapping = {path: each._replace(func=partial(_read, each)) for path, each in super().__mapping__().items()}
        return mapping | {_ATTEND: Handler(self.Attend, Cardinality.STREAM_STREAM, pb.NodeMessage, pb.HubMessage)}

    async def Attend(self, stream: NodeStream) -> None:
        connection = CURRENT.get()
        try:
            with grpc_errors():
                principal = _authenticate(stream)
                slim_down(stream, connection.protocol)
                await self._streams.serve(stream, principal, connection.peer)
        finally:  # a node that has died would never close it
            asyncio.get_running_loop().call_later(2, connection.abort)

    async def GetFleet(self, request: pb.GetFleetRequest) -> AsyncIterator[pb.FleetNode]:
        view = self._hub.view
        for node in [view[NODES][name] for name in status.select(view, request.hosts or "@all")]:
            verdict = asdict(status.node_status(node, guest=_READER.get().guest))
            del verdict["notes"]  # only the JSON API has them
            more = {key: verdict.pop(key) for key in ("labels", "since", "version", "name_clash")}
            yield to_message({"verdict": verdict, **more}, pb.FleetNode)

    async def GetFleetHistory(self, request: pb.GetFleetHistoryRequest) -> AsyncIterator[pb.FleetEvent]:
        span = [time_of(getattr(request, key)) if request.HasField(key) else None for key in ("since", "until")]
        names, page = status.select_for_history(self._hub.view, request.hosts), None
        while not page or page.next:
            after = page.next if page else ""
            page = await self._hub.store.read(
                partial(history.read_page, nodes=names, since=span[0], until=span[1], after=after)
            )
            if (reader := _READER.get()).guest:
                page = status.public_history(page, reader.name)
            for event in map(asdict, page.events):
                yield pb.FleetEvent(node=event.pop("node"), event=to_message(event, agent_pb2.Event))


async def _read(handler: Handler, stream: Stream[Any, Any]) -> None:
    with grpc_errors():
        _READER.set(_authenticate(stream))
        _READER.get().require_reader()
    await handler.func(stream)


def _authenticate(stream: Stream[Any, Any]) -> Principal:
    return CURRENT.get().authenticate(str(stream.metadata.get("authorization", "")) if stream.metadata else "")

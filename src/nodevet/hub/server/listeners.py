"""Opens the endpoints."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import resource
from collections.abc import AsyncIterator, Sequence
from functools import partial

from grpclib.health.service import Health
from grpclib.reflection.service import ServerReflection
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import BaseRoute
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from nodevet.api.serving import sockets
from nodevet.api.serving.connections import ConnectionTable
from nodevet.api.serving.grpc import Grpc
from nodevet.hub.core import Hub
from nodevet.hub.server import http
from nodevet.hub.server.access import HubConnection, HubCredentials
from nodevet.hub.server.service import HubService
from nodevet.hub.server.slimming import TLS_BUFFER

MAX_MESSAGE = 1 << 20


@contextlib.asynccontextmanager
async def serving(hub: Hub, routes: Sequence[BaseRoute]) -> AsyncIterator[None]:
    options, service = hub.options, HubService(hub)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.sslproto.SSLProtocol.max_size = TLS_BUFFER  # its own 256 KiB would be 2.5 GiB for 10,000 nodes
    grpc = Grpc(ServerReflection.extend([service, Health({service: []})]), MAX_MESSAGE)
    app = Starlette(routes=routes)
    app.state.hub = hub
    for kind in http.STATUSES:
        app.add_exception_handler(kind, http.error_response)
    app.add_exception_handler(ClientDisconnect, lambda *_: Response(status_code=400))
    config = Config(app, ws="none", lifespan="off", log_config=None, access_log=False, proxy_headers=False)
    http_log = logging.getLogger("uvicorn.error")
    http_log.setLevel(logging.ERROR)  # it warns of each malformed request
    credentials = HubCredentials(options.credentials or options.state_dir / "credentials/hub")
    table, http_protocol = ConnectionTable(), partial(H11Protocol, config, ServerState())
    connect = partial(HubConnection, table, credentials, options.operator_group, grpc.protocol, http_protocol)
    with contextlib.ExitStack() as stack:
        stack.callback(table.close)
        stack.callback(http_log.setLevel, logging.CRITICAL)  # it would report the requests that we cut short
        for endpoint in filter(None, (options.endpoint, options.listen)):
            await sockets.listen(stack, endpoint, connect, credentials.context() if endpoint.host else None)
        yield

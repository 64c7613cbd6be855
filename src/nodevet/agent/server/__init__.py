"""The agent's listeners, and the services behind them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from grpclib.health.service import Health
from grpclib.reflection.service import ServerReflection

from nodevet.agent.core import Agent
from nodevet.agent.server.connections import CallerConnection
from nodevet.agent.server.gate import GateProtocol
from nodevet.agent.server.nvrx import NvrxService
from nodevet.agent.server.service import AgentService
from nodevet.api.gate import GREETING
from nodevet.api.serving import sockets
from nodevet.api.serving.connections import ConnectionTable
from nodevet.api.serving.grpc import Grpc


@contextlib.asynccontextmanager
async def serving(agent: Agent) -> AsyncIterator[None]:
    settings = agent.settings
    services = [AgentService(agent), NvrxService(agent)]
    grpc = Grpc(ServerReflection.extend([*services, Health({service: [] for service in services})]))
    table = ConnectionTable()
    connect = partial(CallerConnection, table, agent)
    tls = settings.tls.context(server=True) if settings.tls else None

    def api(first: bytes) -> asyncio.Protocol:
        return GateProtocol(agent) if first[:1] == GREETING[:1] else grpc.protocol()

    with contextlib.ExitStack() as stack:
        stack.callback(table.close)
        for endpoint in filter(None, (settings.agent.endpoint, settings.agent.listen)):
            await sockets.listen(stack, endpoint, partial(connect, api, tls if endpoint.host else None))
        if guests := settings.agent.guest_endpoint:
            await sockets.listen(stack, guests, partial(connect, api, guest=True))
        if options := settings.metrics:
            from nodevet.agent.server.metrics import MetricsProtocol

            https = settings.tls.context(server=True, alpn="http/1.1") if settings.tls and options.needs_tls else None
            await sockets.listen(stack, options.endpoint, partial(connect, lambda _: MetricsProtocol(agent), https))
        yield

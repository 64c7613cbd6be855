"""A proxy before a hub that is down takes each connection, and drops it."""

import asyncio
import socket

import pytest
from grpclib.client import Channel

from nodevet.agent.fleet.stream import HubLost, open_stream
from nodevet.api.endpoint import Endpoint


def test_a_connection_that_is_dropped_before_the_request_is_a_lost_hub(tmp_path, monkeypatch):
    connect = Channel.__connect__

    async def overtaken(channel):
        """The order that a busy machine gives now and then."""
        protocol = await connect(channel)
        proxy.accept()[0].close()
        while not protocol.handler.connection_lost:
            await asyncio.sleep(0)
        return protocol

    async def call():
        async with open_stream(Endpoint(proxy.getsockname()), None, {}, 20):
            pass

    monkeypatch.setattr(Channel, "__connect__", overtaken)
    with socket.socket(socket.AF_UNIX) as proxy, pytest.raises(HubLost, match="hub"):
        proxy.bind(str(tmp_path / "s"))
        proxy.listen()
        asyncio.run(call())

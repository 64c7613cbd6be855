"""`v1beta1.DevicePlugin`, for one resource."""

import asyncio
from collections.abc import AsyncIterator, Sized

from nodevet.api.kubelet import plugin_pb2 as pb
from nodevet.api.serving.grpc import Service
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.schedulers.kubernetes.plugin.grants import grant
from nodevet.schedulers.kubernetes.plugin.offers import Offers
from nodevet.schedulers.kubernetes.plugin.options import PluginOptions
from nodevet.schedulers.kubernetes.plugin.preference import prefer

MAX_CONTAINERS = 64  # in one call; the kubelet names one


class PluginService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["DevicePlugin"]

    def __init__(self, host: Host, options: PluginOptions, resource: str) -> None:
        self.resource = resource
        self.offers: Offers = {}
        self.watched, self.unwatched = asyncio.Event(), asyncio.Event()  # whether a ListAndWatch stream is open
        self.unwatched.set()
        self._host = host
        self._options = options
        self._streams: set[asyncio.Event] = set()  # each is set when there is news for it

    def offer(self, offers: Offers) -> None:
        if offers != self.offers:
            self.offers = offers
            for news in self._streams:
                news.set()

    def hang_up(self) -> None:
        for news in list(self._streams):
            self._forget(news)
            news.set()

    def _forget(self, stream: asyncio.Event) -> None:
        self._streams.discard(stream)
        if not self._streams:
            self.watched.clear()
            self.unwatched.set()

    async def GetDevicePluginOptions(self, request: pb.Nothing) -> pb.Abilities:
        return pb.Abilities(prefers=True)

    async def ListAndWatch(self, request: pb.Nothing) -> AsyncIterator[pb.Devices]:
        news, sent = asyncio.Event(), None
        self._streams.add(news)
        self.unwatched.clear()
        self.watched.set()
        try:
            while news in self._streams:
                news.clear()
                if sent != (sent := _listed(self.offers)):  # the kubelet writes each list to disk
                    yield sent
                await news.wait()
        finally:
            self._forget(news)

    async def GetPreferredAllocation(self, request: pb.Choices) -> pb.Selections:
        _limit(request.containers)
        reply = pb.Selections()
        for choice in request.containers:
            reply.containers.add(ids=prefer(self.offers, choice.available, choice.required, choice.size))
            await asyncio.sleep(0)
        return reply

    async def Allocate(self, request: pb.Selections) -> pb.Grants:
        _limit(request.containers)
        reply, offers = pb.Grants(), self.offers
        for selection in request.containers:
            for stranger in (name for name in selection.ids if name not in offers):
                raise BadInput(f"{self.resource} has no device {stranger[:80]!r}")
            reply.containers.append(await grant(self._host, self._options, [offers[name] for name in selection.ids]))
        return reply


def _listed(offers: Offers) -> pb.Devices:
    listed = pb.Devices()
    for name, offer in offers.items():
        device = listed.devices.add(id=name, health="Healthy" if offer.healthy else "Unhealthy")
        if offer.gpu.layout.numa is not None:
            device.topology.nodes.add(id=offer.gpu.layout.numa)
    return listed


def _limit(containers: Sized) -> None:
    if len(containers) > MAX_CONTAINERS:
        raise BadInput(f"a call may name at most {MAX_CONTAINERS} containers")

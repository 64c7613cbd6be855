"""Serves the kubelet's calls to `v1beta1.DevicePlugin`, for one resource."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sized

from nodevet.api.kubelet import plugin_pb2 as pb
from nodevet.api.serving.grpc import Service
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.model import Decision, Refused
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin.allocation import allocate
from nodevet.schedulers.kubernetes.plugin.kubelet import PLUGIN_OPTIONS
from nodevet.schedulers.kubernetes.plugin.offers import Offers
from nodevet.schedulers.kubernetes.plugin.preference import prefer

MAX_CONTAINERS = 64  # in one call; the kubelet names one
Admit = Callable[[Collection[str]], Awaitable[Decision]]  # is asked just before GPUs are handed out


class PluginService(Service):
    descriptor = pb.DESCRIPTOR.services_by_name["DevicePlugin"]

    def __init__(self, host: Host, options: KubernetesOptions, resource: str, admit: Admit) -> None:
        self.resource = resource
        self.offers: Offers = {}
        self.watched = asyncio.Event()  # a ListAndWatch stream is open
        self.unwatched = asyncio.Event()
        self.unwatched.set()
        self._host = host
        self._options = options
        self._admit = admit
        self._streams: set[asyncio.Event] = set()  # each is set when its list may have changed

    def set_offers(self, offers: Offers) -> None:
        if offers != self.offers:
            self.offers = offers
            for stream in self._streams:
                stream.set()

    def close_streams(self) -> None:
        for stream in list(self._streams):
            self._remove_stream(stream)
            stream.set()

    def _remove_stream(self, stream: asyncio.Event) -> None:
        self._streams.discard(stream)
        if not self._streams:
            self.watched.clear()
            self.unwatched.set()

    async def GetDevicePluginOptions(self, request: pb.Empty) -> pb.DevicePluginOptions:
        return PLUGIN_OPTIONS

    async def ListAndWatch(self, request: pb.Empty) -> AsyncIterator[pb.ListAndWatchResponse]:
        stream, sent = asyncio.Event(), None
        self._streams.add(stream)
        self.unwatched.clear()
        self.watched.set()
        try:
            while stream in self._streams:
                stream.clear()
                if sent != (sent := _device_list(self.offers)):  # the kubelet writes each list to disk
                    yield sent
                await stream.wait()
        finally:
            self._remove_stream(stream)

    async def GetPreferredAllocation(self, request: pb.PreferredAllocationRequest) -> pb.PreferredAllocationResponse:
        _check_count(request.container_requests)
        reply = pb.PreferredAllocationResponse()
        for each in request.container_requests:
            ids = prefer(self.offers, each.available_deviceIDs, each.must_include_deviceIDs, each.allocation_size)
            reply.container_responses.add(deviceIDs=ids)
            await asyncio.sleep(0)
        return reply

    async def Allocate(self, request: pb.AllocateRequest) -> pb.AllocateResponse:
        _check_count(request.container_requests)
        reply, offers = pb.AllocateResponse(), self.offers
        for each in request.container_requests:
            if unknown := [name for name in each.devices_ids if name not in offers]:
                raise BadInput(f"{self.resource} has no device {unknown[0][:80]!r}")
            chosen = [offers[name] for name in each.devices_ids]
            if isinstance(answer := await self._admit({offer.gpu.subject for offer in chosen}), Refused):
                raise BadInput(f"{self.resource} is {answer.reason}")
            reply.container_responses.append(await allocate(self._host, self._options, chosen))
        return reply


def _device_list(offers: Offers) -> pb.ListAndWatchResponse:
    listed = pb.ListAndWatchResponse()
    for name, offer in offers.items():
        device = listed.devices.add(ID=name, health="Healthy" if offer.healthy else "Unhealthy")
        if offer.gpu.layout.numa is not None:
            device.topology.nodes.add(ID=offer.gpu.layout.numa)
    return listed


def _check_count(containers: Sized) -> None:
    if len(containers) > MAX_CONTAINERS:
        raise BadInput(f"a call may name at most {MAX_CONTAINERS} containers")

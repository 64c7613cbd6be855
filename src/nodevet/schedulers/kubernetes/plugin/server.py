"""Runs the device plugin: it keeps each resource registered, and its devices true to the verdict."""

import asyncio
import contextlib
import logging
import os
import socket
from pathlib import Path

from grpclib.server import Server

from nodevet.agent.handle import AgentHandle
from nodevet.runtime.backoff import backoff
from nodevet.runtime.waiting import set_or_after
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin import kubelet
from nodevet.schedulers.kubernetes.plugin.offers import offers_by_resource
from nodevet.schedulers.kubernetes.plugin.service import PluginService

EVERY = 5.0  # seconds; the MIG devices can change while the verdict doesn't
UNTIL_FIRST_POLL = 0.1  # the same, while a new check has not polled yet
FIRST_PAUSE = 0.25  # seconds before registering again: the kubelet must have finished dropping the last registration
LONGEST_PAUSE = 2.0
POLL_EVERY = 2.0
STREAMS_END_WITHIN = 0.1
ASK_KUBELET_EVERY = 5  # polls
log = logging.getLogger(__name__)


async def serve(handle: AgentHandle, options: KubernetesOptions) -> None:
    if not handle.gpus():
        log.warning("the device plugin has no GPUs to offer, as no check of the kind gpu is configured")
    services: dict[str, PluginService] = {}
    driver_missing = True
    with handle.withholding_gpus():
        async with asyncio.TaskGroup() as group:
            while True:
                changed, inventory, pause = handle.next_change(), handle.gpus(), EVERY
                # A reload makes a new check, which must not take the GPUs out until it has polled.
                if inventory and inventory.driver_missing is not None:
                    driver_missing = inventory.driver_missing
                elif inventory and not handle.verdict.maintenance:
                    pause = UNTIL_FIRST_POLL
                current = offers_by_resource(handle, options, driver_missing)
                for resource in current.keys() - services.keys():
                    services[resource] = PluginService(handle.host, options, resource, handle.admit_work)
                    group.create_task(PluginRegistration(services[resource], options.kubelet_dir).run())
                for resource, service in services.items():
                    service.set_offers(current.get(resource, {}))
                await set_or_after(changed, pause)


class PluginRegistration:
    """Keeps one resource's socket in the kubelet's folder, and the kubelet listening to it."""

    def __init__(self, service: PluginService, kubelet_dir: Path) -> None:
        self._service = service
        self._kubelet_dir = kubelet_dir
        name = service.resource.partition("/")[2]
        self._socket_prefixes = f"nodevet-{name[:24]}@", f"nvidia-{name}.sock"
        # A name of its own, so that no instance ever has to replace or remove a live one's socket.
        self._path = kubelet_dir / kubelet.PLUGINS / f"{self._socket_prefixes[0]}{os.urandom(4).hex()}.sock"
        self._server: Server | None = None

    async def run(self) -> None:
        service, failures, last_error = self._service, 0, ""
        try:
            while True:
                try:
                    others = await self._register()
                except KubernetesError as error:
                    if last_error != (last_error := str(error)):
                        log.warning("%s is not offered yet: %s", service.resource, last_error)
                    failures += 1
                else:
                    log.info("registered %s with the kubelet", service.resource)
                    failures, last_error = 0, ""
                    why = await self._wait_until_dropped(others)
                    log.info("%s must be registered again: %s", service.resource, why)
                service.close_streams()
                await asyncio.sleep(backoff(failures, FIRST_PAUSE, LONGEST_PAUSE))
        finally:
            service.close_streams()
            try:  # closing the server tells the kubelet nothing, and it would go on using our last list
                await asyncio.sleep(STREAMS_END_WITHIN)
            finally:
                self._close()

    async def _register(self) -> set[str]:
        """Registers with the kubelet, and returns the other plugins that were there before."""
        try:
            if not (self._server and self._path.exists()):  # a kubelet that starts empties the folder
                await self._listen()
        except OSError as error:
            raise KubernetesError(f"cannot listen in {self._path.parent}: {error.strerror or error}") from None
        others = self._other_plugins()
        await kubelet.register(self._kubelet_dir, self._path.name, self._service.resource)
        await set_or_after(self._service.watched, POLL_EVERY)
        return others

    async def _wait_until_dropped(self, others: set[str]) -> str:
        """Waits until the kubelet no longer uses us, and returns the reason.

        When any plugin of a resource leaves, the kubelet drops the one that registered last, and goes back to no
        other. If we were last, our stream ends. If not, it stays open, and tells us nothing.
        """
        service, polls = self._service, 0
        while True:
            await set_or_after(service.unwatched, POLL_EVERY)
            polls += 1
            if service.unwatched.is_set():
                return "the kubelet is not watching"
            if not os.path.exists(self._path):
                return "its socket was removed"
            if others - (others := self._other_plugins()):
                return "another plugin for it has left"
            if not polls % ASK_KUBELET_EVERY and await self._is_forgotten():
                return "the kubelet counts none of its devices"

    async def _is_forgotten(self) -> bool:
        """Whether the kubelet counts none of our devices, as after another plugin that we never saw has left."""
        service, offers = self._service, self._service.offers
        if not any(offer.healthy for offer in offers.values()):
            return False
        with contextlib.suppress(KubernetesError):
            if service.resource not in await kubelet.allocatable_resources(self._kubelet_dir):
                await asyncio.sleep(1)  # it may not have read our latest list yet
                known = await kubelet.allocatable_resources(self._kubelet_dir)
                return service.resource not in known and service.offers is offers
        return False

    def _other_plugins(self) -> set[str]:
        """The sockets of other live plugins for this resource, ours or NVIDIA's."""
        folder = self._path.parent
        try:
            names = {name for name in os.listdir(folder) if name.startswith(self._socket_prefixes)} - {self._path.name}
        except OSError:
            return set()
        return {name for name in names if _is_served(folder / name)}

    async def _listen(self) -> None:
        self._close()
        for other in self._path.parent.glob(f"{self._socket_prefixes[0]}*"):
            if not _is_served(other):  # left by an instance that was killed
                other.unlink(missing_ok=True)
        listener, server = socket.socket(socket.AF_UNIX), Server([self._service])
        try:
            listener.bind(str(self._path))
            self._path.chmod(0o600)
            await server.start(sock=listener)
        except BaseException:
            listener.close()
            raise
        self._server = server

    def _close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
        with contextlib.suppress(OSError):
            self._path.unlink()


def _is_served(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)  # alive, with a full backlog
        return True

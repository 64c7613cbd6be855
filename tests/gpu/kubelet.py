"""A stand-in for the kubelet's side of the device plugin and PodResources protocols. It speaks through grpcio.

with Kubelet(folder) as kubelet:
    agent.tables["kubernetes"] = kubelet.table
    kubelet.plugin().shows(lambda health: len(health) == 8)
    kubelet.restart()
"""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from nodevet.api.kubelet import plugin_pb2 as pb
from nodevet.api.kubelet import pods_pb2

GPU = "nvidia.com/gpu"
PATIENCE = 30


class Plugin:
    """One registration, and each list that came of it."""

    def __init__(self, socket):
        self.lists, self.arrived = [], 0.0  # the latter by perf_counter
        self._news = threading.Condition()
        self._channel = grpc.insecure_channel(f"unix://{socket}", [("grpc.default_authority", "localhost")])
        self.close = self._channel.close
        self.options = self._call("GetDevicePluginOptions", pb.Empty(), pb.DevicePluginOptions)
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def health(self):
        """By id, in the latest list."""
        return {device.ID: device.health for device in self.lists[-1]}

    def shows(self, condition):
        with self._news:
            assert self._news.wait_for(lambda: self.lists and condition(self.health), PATIENCE), self.lists[-1:]

    def lacks(self, *ids):
        """Waits until just these are Unhealthy, and all others Healthy."""
        self.shows(
            lambda health: health and health == dict.fromkeys(health, "Healthy") | dict.fromkeys(ids, "Unhealthy")
        )

    def allocate(self, *ids):
        request = pb.AllocateRequest(container_requests=[{"devices_ids": ids}])
        return self._call("Allocate", request, pb.AllocateResponse).container_responses[0]

    def prefer(self, available, size, required=()):
        container = {"available_deviceIDs": available, "must_include_deviceIDs": required, "allocation_size": size}
        request = pb.PreferredAllocationRequest(container_requests=[container])
        reply = self._call("GetPreferredAllocation", request, pb.PreferredAllocationResponse)
        return list(reply.container_responses[0].deviceIDs)

    def _call(self, name, request, reply):
        call = self._channel.unary_unary(f"/v1beta1.DevicePlugin/{name}")
        return reply.FromString(call(request.SerializeToString(), timeout=PATIENCE))

    def _watch(self):
        with contextlib.suppress(grpc.RpcError, ValueError):  # the latter if the channel is closed already
            for message in self._channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")(b""):
                with self._news:
                    self.lists.append(pb.ListAndWatchResponse.FromString(message).devices)
                    self.arrived = time.perf_counter()
                    self._news.notify_all()


class Kubelet:
    def __init__(self, folder):
        self.folder, self.sockets = folder, folder / "device-plugins"
        # There is no API server, and the plugin needs none.
        self.table = {"device_plugin": True, "kubelet_dir": str(folder), "kubeconfig": str(folder / "no-kubeconfig")}
        self.pods = pods_pb2.ListPodResourcesResponse()
        self._plugins, self._registered = {}, threading.Condition()
        for part in (self.sockets, folder / "pod-resources"):
            part.mkdir(parents=True)

    def __enter__(self):
        calls = {"v1beta1.Registration": ("Register", self._register), "v1.PodResourcesLister": ("List", self._list)}
        handlers = [
            grpc.method_handlers_generic_handler(service, {name: grpc.unary_unary_rpc_method_handler(method)})
            for service, (name, method) in calls.items()
        ]
        self._server = grpc.server(ThreadPoolExecutor(4), handlers)
        for part in ("device-plugins", "pod-resources"):
            self._server.add_insecure_port(f"unix://{self.folder}/{part}/kubelet.sock")
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self.forget()

    def restart(self):
        self.__exit__()
        for socket in self.sockets.iterdir():
            socket.unlink(missing_ok=True)
        self.__enter__()

    def forget(self):
        """So that `plugin` waits for a new registration."""
        while self._plugins:
            self._plugins.popitem()[1].close()

    def plugin(self, resource=GPU):
        with self._registered:
            assert self._registered.wait_for(lambda: resource in self._plugins, PATIENCE), f"no plugin for {resource}"
            return self._plugins[resource]

    def gives(self, pod, resource, *ids):
        container = self.pods.pod_resources.add(namespace="default", name=pod).containers.add()
        container.devices.add(resource_name=resource, device_ids=ids)

    def gives_claim(self, pod, driver, device, *cdi_names):
        claim = self.pods.pod_resources.add(namespace="default", name=pod).containers.add().dynamic_resources.add()
        cdi = [{"name": name} for name in cdi_names]
        claim.claim_resources.add(driver_name=driver, pool_name="node", device_name=device, cdi_devices=cdi)

    def _register(self, message, _):
        request = pb.RegisterRequest.FromString(message)
        assert request.version == "v1beta1"
        plugin = Plugin(self.sockets / request.endpoint)  # as the real one does, it calls back before it answers
        with self._registered:
            self._plugins[request.resource_name] = plugin
            self._registered.notify_all()
        return b""

    def _list(self, *_):
        return self.pods.SerializeToString()

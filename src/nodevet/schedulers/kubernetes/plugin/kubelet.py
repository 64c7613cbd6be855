"""Our calls to the kubelet. Each has a deadline, and raises `KubernetesError`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from nodevet.api.kubelet import plugin_pb2 as pb
from nodevet.api.kubelet import pods_pb2
from nodevet.schedulers.kubernetes.errors import KubernetesError

PLUGINS = "device-plugins"
PLUGIN_OPTIONS = pb.DevicePluginOptions(get_preferred_allocation_available=True)
TIMEOUT = 5.0
REGISTER_TIMEOUT = 12.0  # the kubelet calls us back before it answers, and gives up on that after 10 s
_POD_RESOURCES = "pod-resources/kubelet.sock"
Reply = TypeVar("Reply", bound=Message)


async def register(kubelet_dir: Path, socket: str, resource: str) -> None:
    request = pb.RegisterRequest(version="v1beta1", endpoint=socket, resource_name=resource, options=PLUGIN_OPTIONS)
    path = kubelet_dir / PLUGINS / "kubelet.sock"
    await _call(path, "/v1beta1.Registration/Register", request, pb.Empty, REGISTER_TIMEOUT)


async def list_pods(kubelet_dir: Path) -> Sequence[pods_pb2.PodResources]:
    method, request = "/v1.PodResourcesLister/List", pods_pb2.ListPodResourcesRequest()
    reply = await _call(kubelet_dir / _POD_RESOURCES, method, request, pods_pb2.ListPodResourcesResponse)
    return reply.pod_resources


async def allocatable_resources(kubelet_dir: Path) -> set[str]:
    """The resources of which the kubelet knows a healthy device."""
    method, request = "/v1.PodResourcesLister/GetAllocatableResources", pods_pb2.AllocatableResourcesRequest()
    reply = await _call(kubelet_dir / _POD_RESOURCES, method, request, pods_pb2.AllocatableResourcesResponse)
    return {devices.resource_name for devices in reply.devices if devices.device_ids}


async def _call(socket: Path, method: str, request: Message, reply: type[Reply], timeout: float = TIMEOUT) -> Reply:
    try:
        async with asyncio.timeout(timeout), Channel(path=str(socket)) as channel:
            return await UnaryUnaryMethod(channel, method, type(request), reply)(request)
    except TimeoutError:
        why = f"no answer within {timeout:g}s"
    except GRPCError as error:
        why = error.message or error.status.name
    except OSError as error:
        why = error.strerror or str(error)
    except (StreamTerminatedError, ProtocolError, DecodeError):
        why = "its answer broke off, or made no sense"
    raise KubernetesError(f"cannot call {method.rpartition('/')[2]} of the kubelet at {socket}: {why}")

"""Our calls to the kubelet."""

import asyncio
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from grpclib.client import Channel, UnaryUnaryMethod
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from nodevet.api.kubelet import plugin_pb2 as pb
from nodevet.api.kubelet import pods_pb2
from nodevet.model import one_line

PLUGINS = "device-plugins"
PATIENCE = 5.0
REGISTERING = 12.0  # the kubelet calls us back before it answers, and gives up on that after 10 s
_POD_RESOURCES = "pod-resources/kubelet.sock"
Reply = TypeVar("Reply", bound=Message)


class Unanswered(Exception):
    """The kubelet could not be asked, or refused. The text is a sentence that says so."""


async def register(kubelet_dir: Path, socket: str, resource: str) -> None:
    request = pb.Introduction(version="v1beta1", socket=socket, resource=resource, abilities=pb.Abilities(prefers=True))
    path = kubelet_dir / PLUGINS / "kubelet.sock"
    await _call(path, "/v1beta1.Registration/Register", request, pb.Nothing, REGISTERING)


async def pods(kubelet_dir: Path) -> pods_pb2.Pods:
    return await _call(kubelet_dir / _POD_RESOURCES, "/v1.PodResourcesLister/List", pods_pb2.Question(), pods_pb2.Pods)


async def allocatable(kubelet_dir: Path) -> set[str]:
    """The resources of which it knows a healthy device."""
    method = "/v1.PodResourcesLister/GetAllocatableResources"
    reply = await _call(kubelet_dir / _POD_RESOURCES, method, pods_pb2.Question(), pods_pb2.Allocatable)
    return {share.resource for share in reply.shares if share.ids}


async def _call(socket: Path, method: str, request: Message, reply: type[Reply], patience: float = PATIENCE) -> Reply:
    try:
        async with asyncio.timeout(patience), Channel(path=str(socket)) as channel:
            return await UnaryUnaryMethod(channel, method, type(request), reply)(request)
    except TimeoutError:
        why = f"no answer within {patience:g}s"
    except GRPCError as error:
        why = error.message or error.status.name
    except OSError as error:
        why = error.strerror or str(error)
    except (StreamTerminatedError, ProtocolError, DecodeError):
        why = "its answer broke off, or made no sense"
    raise Unanswered(one_line(f"cannot call {method.rpartition('/')[2]} of the kubelet at {socket}: {why}"))

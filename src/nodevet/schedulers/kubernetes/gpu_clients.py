"""Takes the GPU Operator's own GPU clients off the node for a reset, by the labels that select their nodes."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from nodevet.agent.handle import RepairError
from nodevet.schedulers.kubernetes.api_server import CONFLICT, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.gpu_operator import DEPLOY
from nodevet.schedulers.kubernetes.objects import KubeNode, Pod

PAUSED = "paused-for-nodevet-reset"  # only ever replaces "true", so the label itself says what to put back
_DEVICE_PLUGIN = f"{DEPLOY}device-plugin"
_DAEMON_SETS = {
    f"{DEPLOY}dcgm": "nvidia-dcgm",
    f"{DEPLOY}dcgm-dra": "nvidia-dcgm-dra",
    f"{DEPLOY}dcgm-exporter": "nvidia-dcgm-exporter",
    f"{DEPLOY}dcgm-exporter-dra": "nvidia-dcgm-exporter-dra",
    f"{DEPLOY}gpu-feature-discovery": "gpu-feature-discovery",
    _DEVICE_PLUGIN: "nvidia-device-plugin-daemonset",
}
PODS_END_WITHIN = 90.0  # seconds
POLL_EVERY = 1.0
WRITE_TRIES = 5


def is_client(pod: Pod) -> bool:
    """Whether it is one of the Operator's pods that a pause takes away. With DRA, they have a claim on every GPU."""
    return not pod.is_workload and _daemon_set_of(pod) in _DAEMON_SETS.values()


def _daemon_set_of(pod: Pod) -> str:
    return pod.metadata.name.rpartition("-")[0]


def pause_patch(node: KubeNode) -> dict[str, Any]:
    labels = node.metadata.labels
    # The device plugin's label also selects the MPS daemon, which jobs on the other GPUs need.
    spared = _DEVICE_PLUGIN if labels.get("nvidia.com/mps.capable") == "true" else None
    return _patch(node, {name: PAUSED for name in _DAEMON_SETS if labels.get(name) == "true" and name != spared})


def resume_patch(node: KubeNode) -> dict[str, Any]:
    """Undoes our pause. A pause that the Operator has added after ours stays, as it would have been without ours."""
    ours = {name: value for name in _DAEMON_SETS if (value := node.metadata.labels.get(name, "")).startswith(PAUSED)}
    return _patch(node, {name: value.removeprefix(PAUSED).lstrip("_") or "true" for name, value in ours.items()})


async def pause_clients(api: ApiServer) -> bool:
    """Returns whether there were any, once their pods have ended or have had their time."""
    try:
        labels = (await _write(api, pause_patch)).metadata.labels
        paused = {daemon_set for name, daemon_set in _DAEMON_SETS.items() if labels.get(name) == PAUSED}
        deadline = time.monotonic() + PODS_END_WITHIN
        while paused and time.monotonic() < deadline:
            if not any(_daemon_set_of(pod) in paused for pod in await api.pods()):
                break
            await asyncio.sleep(POLL_EVERY)
    except KubernetesError as error:
        raise RepairError(f"it is in use, and the GPU Operator's pods can't be paused: {error}") from None
    return bool(paused)


async def resume_clients(api: ApiServer) -> None:
    try:
        await _write(api, resume_patch)
    except KubernetesError as error:
        raise RepairError(str(error)) from None


def _patch(node: KubeNode, labels: Mapping[str, str]) -> dict[str, Any]:
    return {"metadata": {"resourceVersion": node.metadata.resourceVersion, "labels": labels}} if labels else {}


async def _write(api: ApiServer, make: Callable[[KubeNode], dict[str, Any]], tries: int = WRITE_TRIES) -> KubeNode:
    node = await api.node()
    try:
        return await api.patch_node(patch) if (patch := make(node)) else node
    except KubernetesError as error:
        if error.status != CONFLICT or tries == 1:
            raise
    return await _write(api, make, tries - 1)

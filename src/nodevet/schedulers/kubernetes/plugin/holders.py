"""Finds out which pod holds which GPU, whichever device plugin or DRA driver gave it out."""

import re
from collections.abc import Collection, Mapping, Sequence

from nodevet.agent.handle import AgentHandle, InventoryGpu
from nodevet.api.kubelet import pods_pb2
from nodevet.model import PCI_ADDRESS, Subject
from nodevet.schedulers.kubernetes import dra, gpu_names
from nodevet.schedulers.kubernetes.api_server import FORBIDDEN, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.objects import Pod
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.plugin import kubelet
from nodevet.schedulers.kubernetes.plugin.offers import mig_resource

# AMD's are whole, or by partition mode.
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/gpu", *(f"amd.com/{mode}px_" for mode in "sdtqc"))
# A site may rename NVIDIA's resource, as to nvidia.com/a100, and its network adapters share that domain.
_MAY_BE_GPUS = re.compile(r".*gpu|nvidia\.com/(?!.*(rdma|roce|sriov|hostdev|mlnx|net|imex|nvswitch)|ib)", re.IGNORECASE)
_GPU_ID = re.compile(r"(gpu|mig)-|nvidia[0-9]", re.IGNORECASE)
_CLAIM_UID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}-")
UNREPORTED = (
    "unreported"  # stands for the devices of a pod that has asked for some, but for which the kubelet lists none
)


async def gpus_by_pod(
    handle: AgentHandle, options: KubernetesOptions, api: ApiServer | None = None, pods: Sequence[Pod] = ()
) -> dict[tuple[str, str], set[str]]:
    """The subjects of each pod's GPUs, by its namespace and name. A device that can't be told is given by its name.

    `pods` are those that the API server has on this node. Without `api`, a DRA device is told by its name alone.
    """
    listed, inventory = await kubelet.list_pods(options.kubelet_dir), handle.gpus()
    gpus = inventory.gpus if inventory else []
    containers = [((pod.namespace, pod.name), container) for pod in listed for container in pod.containers]
    claims = [(key, each) for key, c in containers for claim in c.dynamic_resources for each in claim.claim_resources]
    published = await _published_if_allowed(api) if api and claims else {}
    held: dict[tuple[str, str], set[str]] = {}
    for key, container in containers:
        for devices in container.devices:
            for name in devices.device_ids:
                held.setdefault(key, set()).update(_read_plugin_id(devices.resource_name, name, gpus, options))
    for key, claim in claims:
        held.setdefault(key, set()).update(_read_claim(claim, published, gpus))
    # The kubelet leaves out init containers, a pod that is still starting and, before 1.34, claims.
    claimants = {key for key, _ in claims}
    for pod in pods:
        asks = any(_gives_gpus(resource, options) for resource in pod.limited_resources)
        if (asks and not held.get(pod.key)) or (pod.needs_claims and pod.key not in claimants):
            held.setdefault(pod.key, set()).add(UNREPORTED)
    return {key: devices for key, devices in held.items() if devices}


def may_hold(devices: Collection[str], subject: str) -> bool:
    """Whether a pod with these devices holds the GPU, or has a device that can't be told from it."""
    return subject in devices or not all(map(Subject.is_gpu, devices))


async def _published_if_allowed(api: ApiServer) -> dict[dra.DraDevice, dra.Attributes]:
    try:
        return await dra.published_devices(api)
    except KubernetesError as error:
        if error.status != FORBIDDEN:
            raise
        return {}


def _gives_gpus(resource: str, options: KubernetesOptions) -> bool:
    return resource == options.resource or resource.startswith((*_GPU_RESOURCES, mig_resource(options, "")))


def _read_plugin_id(resource: str, name: str, gpus: Sequence[InventoryGpu], options: KubernetesOptions) -> set[str]:
    if _gives_gpus(resource, options) or _GPU_ID.match(name):
        return {gpu_names.find_gpu(name, gpus) or name}
    if PCI_ADDRESS.fullmatch(name.lower()):
        subject = Subject.gpu(name)
        return {subject} if _MAY_BE_GPUS.match(resource) or any(gpu.subject == subject for gpu in gpus) else set()
    return {name} if _MAY_BE_GPUS.match(resource) else set()  # a stranger's number need not be an index


def _read_claim(
    claim: pods_pb2.ClaimResource, published: Mapping[dra.DraDevice, dra.Attributes], gpus: Sequence[InventoryGpu]
) -> set[str]:
    device = dra.DraDevice(claim.driver_name, claim.pool_name, claim.device_name)
    if subject := gpu_names.find_published_gpu(device, published.get(device, {}), gpus):
        return {subject}
    if subject := gpu_names.find_by_uuid(device.device, gpus):
        return {subject}
    if device.driver == gpu_names.NVIDIA_DRIVER and device.device:
        return gpu_names.read_nvidia_name(device.device, gpus)
    by_cdi = {each for cdi in claim.cdi_devices for each in _read_cdi_name(cdi.name, gpus)}
    return by_cdi or ({device.device or UNREPORTED} if "gpu" in device.driver else set())


def _read_cdi_name(qualified: str, gpus: Sequence[InventoryGpu]) -> set[str]:
    kind, _, name = qualified.partition("=")
    if kind.startswith(f"k8s.{gpu_names.NVIDIA_DRIVER}/"):
        return gpu_names.read_nvidia_name(_CLAIM_UID.sub("", name, count=1), gpus)
    if kind.endswith("nvidia.com/gpu"):
        return {gpu_names.find_gpu(name, gpus) or qualified}
    return {gpu_names.find_by_uuid(name, gpus) or qualified} if "gpu" in kind or _GPU_ID.match(name) else set()

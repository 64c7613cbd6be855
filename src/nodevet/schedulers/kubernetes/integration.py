"""What the `[kubernetes]` table turns on, and what `doctor` says about it."""

import contextlib

from nodevet.agent.handle import Integration, NodeSettings, Remark, RemarkLevel
from nodevet.schedulers.kubernetes import dra
from nodevet.schedulers.kubernetes.api_server import ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.gpu_operator import AMD_POLICIES, NVIDIA_DRIVERS, NVIDIA_POLICIES
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.reconciler import KubernetesReconciler
from nodevet.schedulers.kubernetes.withdrawal import withdraw


async def examine(settings: NodeSettings, options: KubernetesOptions) -> list[Remark]:
    found = []
    if settings.reboots and not settings.has_reboot_command:
        advice = "Kubernetes can't reboot a node; set repair.reboot_command, or reboot = false"
        found.append((RemarkLevel.WARNING, advice))
    if options.device_plugin and not (folder := options.kubelet_dir / "device-plugins").is_dir():
        found.append((RemarkLevel.PROBLEM, f"{folder} is missing; set kubelet_dir, or mount it"))
    async with contextlib.aclosing(ApiServer(settings.node, options)) as api:
        try:
            node = await api.node()
            taints = ", ".join(f"{taint['key']}:{taint['effect']}" for taint in node.spec.taints) or "none"
            found.append((RemarkLevel.OK, f"the Node {api.name} is there; its taints: {taints}"))
            if (shown := node.status.condition(options.replace_condition)) and not shown.is_ours:
                advice = (
                    "so nodevet won't set it; choose another replace_condition, or stop that program from keeping it"
                )
                found.append((RemarkLevel.PROBLEM, f"another program keeps the condition {shown.type}, {advice}"))
            found += await _missing_rights(api, settings, options)
        except KubernetesError as error:
            found.append((RemarkLevel.PROBLEM, str(error)))
    return [Remark(level, "kubernetes", message) for level, message in found]


async def _missing_rights(
    api: ApiServer, settings: NodeSettings, options: KubernetesOptions
) -> list[tuple[RemarkLevel, str]]:
    needed = [("watch", "nodes"), ("patch", "nodes"), ("patch", "nodes/status"), ("create", "events")]
    needed += [("list", "pods")] if options.marks_pods or (settings.repairs and not settings.observing) else []
    needed += [("patch", "pods/status")] if options.marks_pods else []
    needed += [("create", "pods/eviction")] if options.evict and not settings.observing else []
    # The agent does less without these. Only a cluster that has a resource can grant a right to it.
    useful = [] if ("list", "pods") in needed else [("list", "pods")]
    on_rules = ["list", "delete"] if settings.observing else ["list", "delete", "create"]
    optional = {(dra.GROUP, dra.SLICES): ["list"], (dra.GROUP, dra.RULES): on_rules}
    if options.gpu_operator:
        optional |= {NVIDIA_POLICIES: ["list"], NVIDIA_DRIVERS: ["list"], AMD_POLICIES: ["list"]}
    for (group, resource), verbs in optional.items():
        if await api.find_resource(group, resource):
            useful += [(verb, f"{resource}.{group}") for verb in verbs]
    return [
        (
            RemarkLevel.WARNING if settings.observing or right in useful else RemarkLevel.PROBLEM,
            "these credentials may not {} {}".format(*right),
        )
        for right in needed + useful
        if not await api.is_allowed(*right)
    ]


INTEGRATION = Integration(KubernetesOptions, KubernetesReconciler, examine, withdraw)

"""What the `[kubernetes]` table turns on, and what `doctor` says about it."""

import contextlib

from nodevet.agent.handle import Integration, NodeSettings, Remark, RemarkLevel
from nodevet.schedulers.kubernetes.api_server import ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.reconciler import KubernetesReconciler
from nodevet.schedulers.kubernetes.withdrawal import withdraw


async def examine(settings: NodeSettings, options: KubernetesOptions) -> list[Remark]:
    found = []
    if settings.observing and options.startup_taints:
        found.append((RemarkLevel.PROBLEM, "observe mode writes nothing, so startup_taints would never be removed"))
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
            level = RemarkLevel.WARNING if settings.observing else RemarkLevel.PROBLEM
            for verb, resource in _needed_rights(options, settings.repairs):
                if not await api.is_allowed(verb, resource):
                    found.append((level, f"these credentials may not {verb} {resource}"))
        except KubernetesError as error:
            found.append((RemarkLevel.PROBLEM, str(error)))
    return [Remark(level, "kubernetes", message) for level, message in found]


def _needed_rights(options: KubernetesOptions, repairing: bool) -> list[tuple[str, str]]:
    rights = [("watch", "nodes"), ("patch", "nodes"), ("patch", "nodes/status"), ("create", "events")]
    rights += [("list", "pods")] if options.evict or repairing else []
    return rights + ([("patch", "pods/status"), ("create", "pods/eviction")] if options.evict else [])


INTEGRATION = Integration(KubernetesOptions, KubernetesReconciler, examine, withdraw)

"""What `serve` and `doctor` need of the `[kubernetes]` table."""

import contextlib

from nodevet.agent.core import Agent
from nodevet.agent.diagnosis import Remark, RemarkLevel
from nodevet.agent.interfaces import Scheduler
from nodevet.agent.settings import Settings
from nodevet.model import Mode
from nodevet.schedulers.kubernetes.cluster import ApiServerError, Cluster
from nodevet.schedulers.kubernetes.options import KubernetesOptions
from nodevet.schedulers.kubernetes.reconciler import KubernetesReconciler

__all__ = ["KubernetesOptions", "examine", "scheduler"]


def scheduler(agent: Agent, options: KubernetesOptions) -> Scheduler:
    return KubernetesReconciler(agent, options)


async def examine(settings: Settings, options: KubernetesOptions) -> list[Remark]:
    said = []
    if settings.agent.mode is Mode.OBSERVE and options.startup_taints:
        said.append((RemarkLevel.PROBLEM, "observe mode writes nothing, so startup_taints would never be removed"))
    if settings.repair and settings.repair.reboot and not settings.repair.reboot_command:
        said.append(
            (RemarkLevel.WARNING, "Kubernetes can't reboot a node; set repair.reboot_command, or reboot = false")
        )
    if options.device_plugin and not (folder := options.kubelet_dir / "device-plugins").is_dir():
        said.append((RemarkLevel.PROBLEM, f"{folder} is missing; set kubelet_dir, or mount it"))
    async with contextlib.aclosing(Cluster(settings.agent.node, options)) as cluster:
        try:
            node = await cluster.node()
            taints = ", ".join(f"{taint['key']}:{taint['effect']}" for taint in node.spec.taints) or "none"
            said.append((RemarkLevel.OK, f"the Node {cluster.name} is there; its taints: {taints}"))
            lack = RemarkLevel.WARNING if settings.agent.mode is Mode.OBSERVE else RemarkLevel.PROBLEM
            for verb, resource in _rights(options, bool(settings.repair)):
                if not await cluster.may(verb, resource):
                    said.append((lack, f"these credentials may not {verb} {resource}"))
        except ApiServerError as trouble:
            said.append((RemarkLevel.PROBLEM, str(trouble)))
    return [Remark(level, "kubernetes", message) for level, message in said]


def _rights(options: KubernetesOptions, repairing: bool) -> list[tuple[str, str]]:
    rights = [("watch", "nodes"), ("patch", "nodes"), ("patch", "nodes/status"), ("create", "events")]
    rights += [("list", "pods")] if options.evict or repairing else []
    return rights + ([("patch", "pods/status"), ("create", "pods/eviction")] if options.evict else [])

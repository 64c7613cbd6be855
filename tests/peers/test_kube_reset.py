"""The default reset beside the GPU Operator's pods, played by a real DaemonSet with the same node selector."""

import signal

from agents import until
from gpu_clients import GpuHost
from peers.kube_site import UNHEALTHY, Site

DCGM, PLUGIN, EXPORTER = (f"nvidia.com/gpu.deploy.{name}" for name in ("dcgm", "device-plugin", "dcgm-exporter"))
LABELS = {DCGM: "true", PLUGIN: "true", EXPORTER: "false", "nvidia.com/mps.capable": "true"}


def running(kube):
    return [pod for pod in kube.list("pod") if pod["status"]["phase"] == "Running"]


def test_the_operators_pods_leave_for_the_reset_and_come_back_even_after_a_crash(kube, agent, machine):
    site, host = Site(kube, agent, machine), GpuHost(agent, machine)
    agent.env["PATH"] += ":" + str(tools := host.state / "tools")
    tools.mkdir()
    for name in ("nsenter", "unshare"):  # they start the agent in the cluster's network
        (tools / name).symlink_to(f"/usr/bin/{name}")
    agent.tables["repair"] = {"reboot": False, "every": "0.2s"}
    site.label(LABELS)
    pod = kube.pod("dcgm")["spec"] | {"nodeSelector": {DCGM: "true"}, "restartPolicy": "Always"}
    selector = {"app": "nvidia-dcgm"}
    spec = {"selector": {"matchLabels": selector}, "template": {"metadata": {"labels": selector}, "spec": pod}}
    kube.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "nvidia-dcgm"}, "spec": spec})
    until(lambda: running(kube), "DCGM's pod", 60)
    # Refused once, and then it hangs.
    host.reset.does(f"echo 'exec sleep 600' > {host.state}/reset.body; echo In use by another client; exit 255")
    site.start()
    site.shows("True")
    site.probe.finds({"outcome": "fail", "subject": "gpu:0000:3b:00", "remedy": "reset_gpu"})
    agent.client.run()
    site.probe.mend()
    until(lambda: host.reset.runs == 2, "the second try", 60)
    assert not running(kube) and UNHEALTHY in str(kube.taints())
    assert site.labels().items() >= (LABELS | {DCGM: "paused-for-nodevet-reset"}).items()
    agent.stop(signal.SIGKILL)
    host.reset.mend()
    site.start()
    until(lambda: agent.client.run().state == "healthy", "the node's return")
    assert site.labels().items() >= LABELS.items()
    until(lambda: running(kube), "DCGM's pod", 60)

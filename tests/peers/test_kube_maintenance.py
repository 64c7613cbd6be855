"""`maintenance --wait` on a real API server and kubelet."""

from guards import Commands
from peers.kube_site import PENDING, Site


def test_it_waits_for_the_last_pod(kube, agent, machine, tmp_path):
    site = Site(kube, agent, machine)
    site.start()
    site.shows("True")
    kube.apply(kube.pod("train"))
    kube.pod_becomes("train", "Running")
    with Commands(tmp_path) as commands:
        waiting = commands.start("maintenance", "--endpoint", agent.socket, "--for", "1h", "--wait")
        waiting.says("1 job still runs (counting pods")
        kube.delete("pod", "train")
        assert waiting.status() == 0
    assert all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in kube.list("pod"))  # if it is still listed
    site.tainted({PENDING: "NoSchedule"})

"""`maintenance --wait` and a test's hold on a real API server and kubelet."""

from agents import until
from guards import Commands
from peers.kube_site import HOLDING, PENDING, Site


def test_it_waits_for_the_last_pod(kube, agent, machine, tmp_path):
    site = Site(kube, agent, machine)
    burn = agent.switch("burn", groups=["deep"])
    site.start()
    site.shows("True")
    kube.apply(kube.pod("train"))
    kube.pod_becomes("train", "Running")
    with Commands(tmp_path) as commands:
        test = commands.start("gate", "--endpoint", agent.socket, "--group", "deep")
        site.tainted({PENDING: "NoSchedule"})
        assert site.shows("Unknown")["reason"] == "HeldForTest"
        until(lambda: (jobs := agent.verdict().jobs) and jobs.count == 1, "the pod to be counted")
        waiting = commands.start("maintenance", "--endpoint", agent.socket, "--for", "1h", "--wait")
        waiting.says("1 job still runs (counting pods")
        assert burn.runs == 0
        kube.delete("pod", "train")
        assert (waiting.status(), test.status(), burn.runs) == (0, 1, 1)  # the gate refuses for the maintenance
    assert all(pod["status"]["phase"] in ("Succeeded", "Failed") for pod in kube.list("pod"))  # if it is still listed
    site.tainted({PENDING: "NoSchedule"})


def test_the_hold_of_one_gpu_waits_only_for_its_pod(kube, agent, machine):
    site = Site(kube, agent, machine)
    site.with_gpus()
    site.start(device_plugin=True, patch=HOLDING)

    def allocatable():
        return kube.node()["status"]["allocatable"].get("nvidia.com/gpu")

    until(lambda: allocatable() == "8", "the GPUs")
    for name in ("train", "neighbour"):
        kube.apply(kube.pod(name, "echo $NVIDIA_VISIBLE_DEVICES; exec sleep 3600", gpus=1))
        kube.pod_becomes(name, "Running")
    uuid = until(lambda: kube.logs("train").strip())
    site.hold(next(gpu.subject for gpu in agent.verdict().gpus if gpu.uuid == uuid))
    until(lambda: (jobs := agent.verdict().jobs) and jobs.count == 1, "its pod to be counted")
    until(lambda: allocatable() == "7", "the GPU to be withheld")
    kube.delete("pod", "train")
    until(lambda: not agent.verdict().holds[0].waiting, "the test to begin", 60)
    assert not kube.taints() and kube.get("pod", "neighbour")["status"]["phase"] == "Running"


def test_an_idle_test_has_ended_before_a_pod_gets_its_gpu(kube, agent, machine):
    site = Site(kube, agent, machine)
    site.with_gpus()
    burn, flag = agent.switch("burn", groups=["deep"], timeout="5m"), agent.folder / "burning"
    burn.does(f"trap 'rm {flag}; exit' TERM; touch {flag}; while :; do sleep 0.1; done")
    agent.tables["tests"] = {"every": "1s", "idle_for": "0.1s"}
    site.start(device_plugin=True)
    until(flag.exists, "the idle test to begin", 60)
    kube.apply(kube.pod("train", gpus=1))
    kube.pod_becomes("train", "Running")
    assert not flag.exists() and agent.events("hold-end")[0].message.endswith("a job has come")

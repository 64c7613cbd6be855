"""Jobs of several pods, on the real Job controller: the peers of a pod that a fault hits are not charged."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from agents import NODEVET, until
from peers.kube_jobs import DIES_ON_REQUEST, SpreadJobs, recipe
from peers.kube_site import UNHEALTHY, Site

HERE = "sandbox-node"
JOBSET = "jobset.sigs.k8s.io/"


@pytest.fixture
def jobs(kube):
    yield (made := SpreadJobs(kube))
    made.tidy()


@pytest.fixture
def site_on(kube, jobs, machine, new_agent):
    """Starts an agent for a Node."""

    def start(node, *, evicting=False, **options):
        agent = new_agent()
        site = Site(kube, agent, machine)
        agent.options |= {"node": node, "volatile_state": False}
        agent.checks["probe"]["evict"] = evicting
        site.start(**({"evict": True} if evicting else {"mark_pods": True}), **options)
        agent.becomes("healthy")
        return site

    return start


def is_leaving(kube, name):
    return not (pod := kube.get("pod", name)) or "deletionTimestamp" in pod["metadata"]


def test_peers_are_marked_before_the_eviction_and_a_replacements_bug_is_charged(kube, jobs, site_on):
    ours, *peers = jobs.start("train", [HERE, "b", "c"])
    pair = jobs.start("pair", [HERE, "b"])
    (stranger,) = jobs.start("stranger", ["b"])
    site = site_on(HERE, evicting=True)
    kube.forget_requests()
    site.breaks()
    until(lambda: is_leaving(kube, ours), "the eviction")
    assert jobs.marked(*peers, pair[1])
    in_order = ["patch pods/status 200"] * 5 + ["create pods/eviction 201"] * 2
    until(lambda: [each for each in kube.writes() if "pods" in each] == in_order, "all marks, and then the evictions")
    assert jobs.claimants(peers[0]) == [HERE]

    until(lambda: not kube.get("pod", ours), "the pod to go")
    site.mends()  # a quick repair, long before a collective times out
    site.tainted({})
    for name in (*peers, stranger):
        jobs.crash(name)
    assert jobs.charged("train", ours, *peers) == 0 and not jobs.failure("train")
    assert jobs.charged("stranger", stranger) == 1

    (replacement,) = until(lambda: set(jobs.pods("pair")) - set(pair), "a replacement", 60)
    jobs.place(replacement, "c")
    site.breaks()  # which has the agent look again
    kube.apply(kube.pod("witness", nodeName=HERE))
    until(lambda: len(site.agent.events("kubernetes-evicted")) == 3, "a look")
    jobs.crash(replacement)
    assert until(lambda: jobs.failure("pair"), "the Job to fail")["reason"] == "BackoffLimitExceeded"


def test_the_sidecar_saves_a_job_whose_pods_die_before_the_fault_is_seen(kube, jobs, site_on):
    (sidecar,) = recipe(None)["spec"]["initContainers"]
    sidecar |= {"image": kube.image, "imagePullPolicy": "Never"}
    sidecar["command"][-1] = sidecar["command"][-1].replace("sleep 20", "until [ -e /tmp/go ]; do sleep 0.1; done")
    pod = kube.pod("x", DIES_ON_REQUEST, initContainers=[sidecar], terminationGracePeriodSeconds=30)
    ours, peer = jobs.start("train", ["b", HERE], pod=pod)
    site = site_on("b")
    jobs.crash(peer)
    until(lambda: kube.attempt("kubectl", "exec", peer, "-c", "main", "--", "true").returncode, "the peer's crash")
    assert kube.get("pod", peer)["status"]["phase"] == "Running"
    site.breaks()
    until(lambda: jobs.marked(ours, peer), "the marks")
    kube.attempt("kubectl", "exec", peer, "-c", sidecar["name"], "--", "touch", "/tmp/go")
    jobs.crash(ours)
    assert jobs.charged("train", ours, peer) == 0 and not jobs.failure("train")
    assert not [write for write in kube.writes() if "eviction" in write]


def test_a_gpus_fault_marks_the_peer_beside_it_and_no_other_job(kube, jobs, agent, machine):
    site = Site(kube, agent, machine)
    nvml = site.with_gpus()
    site.start(device_plugin=True, mark_pods=True)
    until(lambda: kube.node()["status"]["allocatable"].get("nvidia.com/gpu") == "8", "eight GPUs")
    pod = kube.pod("x", "echo $NVIDIA_VISIBLE_DEVICES; sleep 3600", gpus=1)
    ours, beside, far = jobs.start("train", [HERE, HERE, "b"], pod=pod)
    others = jobs.start("other", [HERE, "b"], pod=pod)
    held = until(lambda: kube.logs(ours).strip(), "its GPU")
    nvml.xid([gpu["uuid"] for gpu in nvml.gpus].index(held), 95)
    until(lambda: agent.events("kubernetes-marked-peers"), "the marks")
    assert [jobs.condition(name)["reason"] for name in (ours, beside, far)] == ["Xid95", "FaultOfPeer", "FaultOfPeer"]
    assert not any(map(jobs.condition, others))


def test_who_is_a_peer(kube, jobs, site_on):
    def bare(name, node, labels, namespace="default"):
        pod = kube.pod(name, nodeName=node, labels=labels)
        pod["metadata"]["namespace"] = namespace
        kube.apply(pod)

    jobset = {f"{JOBSET}jobset-name": "set", f"{JOBSET}restart-attempt": "0"}
    groups = {"set": jobset, "torch": {"training.kubeflow.org/job-name": "torch"}}
    groups |= {name: {"kueue.x-k8s.io/pod-group-name": name} for name in ("group", "dead", "long-dead", "leaving")}
    for name, labels in groups.items():
        bare(f"{name}-ours", "b", labels)
        bare(f"{name}-peer", "c", labels)
    bare("restarted", "c", jobset | {f"{JOBSET}restart-attempt": "1"})
    jobs.start("elsewhere", ["c"], namespace="kube-public", labels=jobset)
    jobs.start("sweep", ["b", "c"], annotations={"nodevet.io/mark-peers": "false"})
    template = {"metadata": {"labels": groups["group"] | {"app": "web"}}, "spec": kube.pod("x", nodeName="c")["spec"]}
    template["spec"]["restartPolicy"] = "Always"
    service = {"selector": {"matchLabels": {"app": "web"}}, "template": template}
    kube.apply({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "web"}, "spec": service})
    until(lambda: kube.list("pod", labelSelector="app=web"), "the ReplicaSet's pod")
    site = site_on("b")
    jobs.crash("dead-ours")
    jobs.crash("long-dead-ours", datetime.now(UTC) - timedelta(minutes=5))
    kube.delete("pod", "leaving-ours")
    site.breaks()
    until(lambda: len(site.agent.events("kubernetes-marked-peers")) == 5, "five jobs")
    on_c = [pod["metadata"] for pod in kube.list("pod", None, fieldSelector="spec.nodeName=c")]
    marked = {each["name"] for each in on_c if jobs.condition(each["name"], each["namespace"])}
    assert marked == {f"{name}-peer" for name in ("set", "torch", "group", "dead", "leaving")}
    assert jobs.marked("leaving-ours")


def test_each_faulty_node_ends_only_its_own_claim(kube, jobs, site_on):
    _, _, peer = jobs.start("train", ["b", "c", "d"])
    b, c = site_on("b"), site_on("c")

    def claimed_by(*nodes):
        until(lambda: jobs.claimants(peer) == list(nodes), f"the claims of {nodes}")

    b.breaks()
    c.breaks()
    claimed_by("b", "c")
    b.mends()
    claimed_by("c")
    b.breaks()
    claimed_by("b", "c")
    c.agent.stop()
    assert f"its mark on pod default/{peer}" in kube.run(*NODEVET, "withdraw", "--config", c.agent.write())
    claimed_by("b")
    b.agent.stop()
    b.agent.options["mode"] = "observe"
    b.start()
    until(lambda: not any(map(jobs.condition, jobs.pods("train"))), "observe mode to leave nothing")
    jobs.crash(peer)
    assert jobs.charged("train", peer) >= 1


def test_a_peers_agent_leaves_a_mark_alone_and_ends_it_when_its_writer_is_dead(kube, jobs, site_on):
    _, peer = jobs.start("train", ["b", "c"])
    site_on("c", mark_peers_for="5s")
    faulty = site_on("b", mark_peers_for="5s")
    faulty.breaks()
    mark = until(lambda: jobs.condition(peer), "the mark")  # it may be gone after a slow stop
    faulty.agent.stop()
    ends = datetime.fromisoformat(re.search(r"until (\S+)\)", mark["message"])[1])
    until(lambda: not jobs.condition(peer), "the mark to end")
    assert datetime.now(UTC) >= ends
    jobs.crash(peer)
    assert jobs.charged("train", peer) >= 1


def test_a_refusal_for_one_peer_holds_up_nothing_else(kube, jobs, site_on):
    ours, locked, free = jobs.start("train", ["b", "c", "d"])
    site = site_on("b", evicting=True)
    with kube.refusing("pods/status", f"request.name == '{locked}'"):
        url = kube.url("pod", locked, "status") + "?dryRun=All"
        until(lambda: kube.request("PATCH", url, {}, content="merge-patch+json")[0] != 200, "the policy to hold")
        site.breaks()
        until(lambda: is_leaving(kube, ours), "the eviction")
        assert UNHEALTHY in [taint["key"] for taint in kube.get("node", "b")["spec"]["taints"]]
        assert jobs.marked(free) and not jobs.marked(locked)
        assert "cannot mark pods" in until(lambda: site.agent.events("kubernetes-trouble"), "a word")[0].message
    until(lambda: jobs.marked(locked), "another try", 60)


def test_the_jobsets_jobs_fail_with_a_reason_that_tells_a_fault_from_a_bug(kube, jobs, site_on):
    jobset = recipe("JobSet")["spec"]
    spec, (rule,) = jobset["replicatedJobs"][0]["template"]["spec"], jobset["failurePolicy"]["rules"]
    jobs.start("leader", ["b"], spec=spec, labels={f"{JOBSET}jobset-name": "set"})
    (worker,) = jobs.start("worker", ["c"], spec=spec, labels={f"{JOBSET}jobset-name": "set"})
    (buggy,) = jobs.start("buggy", ["c"], spec=spec, labels={f"{JOBSET}jobset-name": "another"})
    site_on("b").breaks()
    until(lambda: jobs.marked(worker), "the mark")
    jobs.crash(worker)
    jobs.crash(buggy)
    failure = until(lambda: jobs.failure("worker"), "the Job to fail")
    assert failure["reason"] in rule["onJobFailureReasons"] and "NodevetFault" in failure["message"]
    assert until(lambda: jobs.failure("buggy"), "the Job to fail")["reason"] == "BackoffLimitExceeded"

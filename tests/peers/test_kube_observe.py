"""Going back to observe mode, and what it shows, on a real API server."""

import pytest
from agents import NODEVET, until
from peers.kube_site import PENDING, UNHEALTHY, Site

HARD = "NoSchedule"
WOULD_TAINT, WOULD_DO = "nodevet.io/would-taint", "nodevet.io/would-do"


@pytest.fixture
def site(kube, agent, machine):
    return Site(kube, agent, machine)


def test_it_lifts_what_keeps_work_out_and_shows_what_it_would_do(kube, site):
    def marked():
        return "NodevetFault" in [each["type"] for each in kube.get("pod", "train")["status"]["conditions"]]

    kube.apply(kube.pod("train"))
    kube.pod_becomes("train", "Running")
    for key in (PENDING, "example.org/preset", "example.org/theirs"):
        site.add_taint(key)
    site.agent.options["mode"] = "observe"
    site.start(evict=True, startup_taints=["example.org/preset"])
    site.tainted({"example.org/theirs": HARD})
    site.breaks()
    until(lambda: site.labels().get(WOULD_TAINT) == "unhealthy", "the label")
    assert kube.node_name in kube.kubectl("get", "nodes", "-l", WOULD_TAINT)
    until(lambda: "FaultObserved" in [event["reason"] for event in kube.list("event")], "the Event")
    top, _, events = kube.kubectl("describe", "node", kube.node_name).partition("Events:")
    assert f"taint the node with {UNHEALTHY}" in top
    assert "because probe: the fan has stopped" in top
    assert "only observed: probe: the fan has stopped" in events
    assert not kube.condition("NodevetHealthy") and UNHEALTHY not in kube.taints() and not marked()

    site.set_mode("enforce")
    site.tainted({"example.org/theirs": HARD, UNHEALTHY: HARD})
    until(lambda: WOULD_TAINT not in site.labels() and WOULD_DO not in site.annotations(), "the preview to go")
    until(marked, "the pod's mark")
    site.set_mode("observe")
    site.tainted({"example.org/theirs": HARD})
    until(lambda: not kube.condition("NodevetHealthy") and not marked(), "the conditions to go")
    until(lambda: WOULD_TAINT in site.labels(), "the label")
    site.mends()
    until(lambda: not [key for key in site.labels() | site.annotations() if "nodevet" in key], "nothing to show")


def test_one_check_that_observes_is_shown_beside_the_real_verdict(kube, site):
    site.agent.checks["probe"]["mode"] = "observe"
    site.start()
    site.breaks()
    until(lambda: site.labels().get(WOULD_TAINT) == "unhealthy", "the label")
    until(lambda: site.shows("True")["reason"] == "Degraded", "the condition")
    assert not kube.taints()
    kube.run(*NODEVET, "withdraw", "--config", site.agent.write())
    assert WOULD_TAINT not in site.labels() and WOULD_DO not in site.annotations()


def test_with_only_the_right_to_read_it_says_so_once_and_does_not_keep_trying(kube, site):
    kube.kubectl("create", "serviceaccount", "reader")
    kube.kubectl("create", "clusterrole", "reader", "--verb=get,watch", "--resource=nodes")
    kube.kubectl("create", "clusterrolebinding", "reader", "--clusterrole=reader", "--serviceaccount=default:reader")
    (config := site.agent.folder / "kubeconfig").write_text(kube.path(kube.env["KUBECONFIG"]).read_text())
    token = kube.kubectl("create", "token", "reader").strip()
    kube.kubectl("config", f"--kubeconfig={config}", "set-credentials", "user", f"--token={token}")
    site.add_taint(PENDING)
    site.agent.options["mode"] = "observe"
    site.start(kubeconfig=config, evict=True)
    until(lambda: site.agent.events("kubernetes-trouble"), "a word")
    for _ in range(3):
        site.breaks()
        site.mends()
    until(lambda: kube.writes().count("create events 403") >= 2, "the Events' tries")
    assert kube.writes().count("patch nodes 403") == 1
    (told,) = site.agent.events("kubernetes-trouble")
    assert "observe mode lacks a right" in told.message
    assert "may not patch nodes" in kube.attempt(*NODEVET, "doctor", "--config", site.agent.write()).stdout

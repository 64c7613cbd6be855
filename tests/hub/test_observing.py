"""The nodes that would be drained without observe mode."""

import json

from agents import until
from hubs import ask, fault, metric, news


def observe(node, *faults):
    node.tell(*(each | {"observed": True} for each in faults), state="degraded", would_be="unhealthy")


def test_they_are_listed_with_their_causes(lite_hub):
    hub = lite_hub.start(silent_after="1h")
    nodes = [hub.node(f"gpu{number}") for number in range(1, 7)]
    assert "drained" not in hub.cli("status").stdout
    assert "drained" not in news(hub)["changes"]["panels"]["counts"]
    observe(nodes[0], fault())
    observe(nodes[1], fault("muted", silenced=True), fault())
    nodes[2].tell(would_be="pending", waiting_for=("scratch",))
    nodes[3].tell(fault(severity="warning", observed=True), state="degraded")
    nodes[4].tell(fault("real"), fault(observed=True))  # it is drained already

    status = json.loads(hub.cli("status", "--json").stdout)
    assert status["would_drain"] == "gpu[1-3]"
    assert [[each[key] for key in ("state", "cause", "hosts", "message")] for each in status["would_drain_causes"]] == [
        ["unhealthy", "xid-79", "gpu[1-2]", "xid-79!"],
        ["pending", "starting", "gpu3", "waiting for scratch"],
    ]
    printed = hub.cli("status").stdout
    assert "Would be drained without observe mode: gpu[1-3]" in printed.splitlines()
    alone = hub.cli("status", "--node", "gpu1").stdout.splitlines()
    assert [line.split("  ")[0] for line in alone if "gpu1: xid-79!" in line] == ["would be unhealthy"]
    assert hub.client.status("gpu[2-6]").would_drain == "gpu[2-3]"
    assert [metric(hub, f'nodes_would_drain{{state="{state}"}}') for state in ("unhealthy", "pending")] == [2, 1]
    assert metric(hub, 'would_drain_faults{code="xid-79"}') == 2
    until(lambda: "3 nodes would be drained" in news(hub)["changes"]["panels"]["counts"], "the page")
    assert "It would be drained" in ask(hub, "/nodes/gpu1")[2]
    assert "would be drained" not in ask(hub, "/nodes/gpu4")[2]


def test_a_long_list_is_never_cut(lite_hub):
    names = [f"{letter * 240}1" for letter in "abcdefghij"]
    lite_hub.start()
    for name in names:
        observe(lite_hub.node(name), fault())
    assert f"observe mode: {','.join(names)}\n" in lite_hub.cli("status").stdout


def test_one_observed_check_of_a_real_agent(lite_hub, agent):
    probe = lite_hub.start().enrol(agent).switch(mode="observe")
    assert "drained" not in agent.start().cli("status").stdout
    probe.fail()
    agent.client.run()
    assert "Without observe mode, this node would be drained: probe: it is broken\n" in agent.cli("status").stdout
    until(lambda: lite_hub.status().would_drain == "gpu017", "the hub to list it")

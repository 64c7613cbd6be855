"""`silence --code --subject`, on a node and through the hub."""

import json


def test_one_code_is_ignored_on_a_node_and_for_the_fleet_also_while_the_agent_is_away(lite_hub, agent):
    hub, probe = lite_hub.start(), agent.switch()
    probe.finds(*({"outcome": "fail", "subject": "mount:/a", "code": code} for code in ("noisy", "real")))
    hub.enrol(agent).start().becomes("unhealthy")
    hub.shows(gpu017="unhealthy")

    done = agent.cli("silence", "probe", "--code", "noisy", "--for", "1h", "--json")
    assert json.loads(done.stdout)["verdict"]["state"] == "unhealthy"
    assert "noisy of probe is silenced" in agent.cli("status").stdout
    for wider in (("--code", ""), ("--code", "real", "--code", "noisy")):
        assert agent.cli("silence", "probe", *wider, "--for", "1h").returncode == 2

    only = "--code", "real", "--subject", "mount:/a", "--reason", "known"
    assert hub.cli("silence", "@all", "probe", *only, "--for", "1h").stdout == "done: gpu017\n"
    hub.shows(gpu017="degraded")

    agent.stop()
    assert agent.cli("run", "--config", agent.config, "--", "true").returncode == 0
    aside = agent.state_dir.rename(agent.state_dir.with_name("aside"))  # as for a user who can't read the store
    assert agent.cli("run", "--config", agent.config, "--", "true").returncode == 0
    aside.rename(agent.state_dir)
    assert agent.start().verdict().state == "degraded"
    hub.shows(gpu017="degraded")
    assert hub.cli("silence", "@all", "probe", *only, "--end").returncode == 0
    assert [fault.code for fault in agent.becomes("unhealthy").faults if fault.stops_work] == ["real"]


def test_an_older_agent_is_never_told_to_silence_the_whole_check(lite_hub):
    node = lite_hub.start().node("gpu1")
    lite_hub.command("silence", hosts="gpu1", words=("kernel",), code="xid-119", seconds=60, wait=0)
    while not node.orders:
        node.ask()
    assert [order.verb for order in node.orders] == ["silence-faults"]

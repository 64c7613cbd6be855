"""Whose drain it is, as a real Slurm rewrites reasons; and going back, with observe mode and `withdraw`."""

import json

from agents import NODEVET, until
from gpu.standin import StandIn

BROKEN = "nodevet: probe: it is broken"


def test_a_node_that_dies_after_our_drain_was_lifted_is_not_resumed(cluster):
    (node,) = cluster.start(1, "SlurmdTimeout=6", hooks=False)
    node.probe.fail()
    node.is_drained(BROKEN)
    node.probe.mend()
    node.is_in_service()
    assert node.reason == "none"
    node.stop()
    node.update("reason=nodevet: left by a resume of 0.1.0")
    cluster.stop_slurmd(node)
    until(lambda: "down" in node.flags, "Slurm to give up", 60)
    node.start()
    cluster.start_slurmd(node)
    until(lambda: "not_responding" not in node.flags, "slurmd to register")
    node.has_looked()
    assert "down" in node.flags
    assert node.reason.endswith("Not responding")


def test_our_drain_is_lifted_after_a_refused_registration(cluster):
    cluster.folder.joinpath("gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    lines = "GresTypes=gpu", "NodeName=DEFAULT Gres=gpu:2", "SlurmdParameters=shutdown_on_reboot"  # no config_overrides
    (node,) = cluster.start(1, *lines, files=[cluster.folder / "gres.conf"], hooks=False)
    node.probe.fail()
    node.is_drained(BROKEN)
    node.has_looked()
    gres = cluster.conf_folder / "gres.conf"
    whole = gres.read_text()
    for text, invalid in ((whole.partition("\n")[0], True), (whole, False)):
        gres.write_text(text + "\n")
        cluster.stop_slurmd(node)
        cluster.start_slurmd(node)
        until(lambda invalid=invalid: ("invalid_reg" in node.flags) == invalid, "slurmd to register")
        if invalid:
            assert node.reason.startswith("gres/gpu count" if cluster.release >= "23.02" else BROKEN)
            node.probe.mend()
            node.becomes("healthy")
    node.is_in_service()


def test_observe_mode_and_then_withdraw_leave_only_what_is_the_sites(cluster, tmp_path):
    for node in cluster.nodes[:2]:
        node.env |= StandIn(tmp_path / node.name, count=2).env
        node.check("gpu", "gpu", every="1s")
    first, second, third = cluster.boot(3, "NodeName=DEFAULT Features=rack7")
    third.update("state=drain", "reason=fan", "comment=ticket 7")  # before a drain of ours can be on its way
    for node in cluster.nodes:
        node.start()
    first.is_in_service()
    second.is_in_service()
    for node in cluster.nodes:
        node.probe.fail()
    first.is_drained(BROKEN)
    first.options["mode"] = "observe"
    first.reload()
    first.is_in_service()
    until(lambda: first.show("Comment") == "nodevet would drain: probe: it is broken")
    assert cluster.run("srun", "-w", "n1", "hostname") == "n1\n"
    second.is_drained(BROKEN)
    until(lambda: "nodevet_gpu" in second.show("Features"))

    done = cluster.attempt(*NODEVET, "withdraw", "--config", first.config)  # beside its agent
    assert (done.returncode, done.stdout) == (0, "n1: removed the features, the comment\n")
    assert f"slurm.conf still runs our hooks: remove Prolog={cluster.folder}/hooks/nodevet-prolog; " in done.stderr
    second.stop()
    nodes = json.loads(cluster.run(*NODEVET, "withdraw", "--all-nodes", "--json", "--config", first.config))["nodes"]
    assert {each["node"]: each["removed"] for each in nodes if each["removed"]} == {"n2": ["the drain", "the features"]}
    assert "nodevet" not in cluster.run("scontrol", "show", "nodes")
    assert [node.show("Features") for node in cluster.nodes] == ["rack7"] * 3
    assert ("drain" in second.flags, third.reason, third.show("Comment")) == (False, "fan", "ticket 7")


def test_a_trial_keeps_the_sites_health_check_and_prolog(cluster):
    node = cluster.nodes[0]
    node.options["mode"] = "observe"
    programs = {"nhc": "/usr/bin/scontrol update nodename=n1 state=drain reason='NHC: fan'", "prolog": "true"}
    for name, body in programs.items():
        (script := cluster.folder / name).write_text(f"#!/bin/sh\n[ -e $0.on ] || exit 0\n{body}\necho >>$0.ran")
        script.chmod(0o755)
    site = f"HealthCheckProgram={cluster.folder}/nhc", "HealthCheckInterval=2", f"Prolog={cluster.folder}/pro*g"
    cluster.start(1, *site, hooks=False)
    printed = cluster.run(*NODEVET, "slurm", "install", cluster.folder / "hooks", "--config", node.config).splitlines()
    conf = cluster.conf_folder / "slurm.conf"
    keys = tuple(line.partition("=")[0] + "=" for line in printed)
    conf.write_text(
        "\n".join([*printed, *(line for line in conf.read_text().splitlines() if not line.startswith(keys)), ""])
    )
    cluster.run("scontrol", "reconfigure")
    until(lambda: "with-site" in cluster.attempt("scontrol", "show", "config").stdout)
    job = cluster.submit("true", "--hold")
    (cluster.folder / "prolog.on").touch()
    cluster.run("scontrol", "release", job)
    cluster.job_becomes(job, "COMPLETED")
    assert cluster.lines("prolog.ran") == [""]
    (cluster.folder / "nhc.on").touch()
    node.is_drained("NHC: fan")

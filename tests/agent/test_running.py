"""The agent's timers, boots, reloads and signals."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from agents import until
from guards import own_process_table
from processes import gone

from nodevet.agent import reloading, settings
from nodevet.api.endpoint import Tls
from nodevet.api.hub_access import FleetOptions
from nodevet.cli import wiring
from nodevet.config.document import AGENT_TABLES
from nodevet.notify.options import NotifyOptions

# Whoever adds a key must make it take effect on a reload and list it here, or list it as needing a restart.
LIVE = {
    "agent": """mode default_checks boot_grace operator_group mirror volatile_state nfd_file history_for
        history_events""",
    "repair": "reset_gpu reboot reset_command reboot_command idle_command before timeout every",
    "fleet": "endpoint heartbeat ca cert key token_file",
    "tests": "every idle_for new_nodes retry_after",
    "notify": "urls urls_file webhook webhook_file webhook_token_file group_for timeout retry_after retry_for",
    "slurm": "bin_dir conf every timeout features maintenance evict max_requeues",
    "kubernetes": """kubeconfig timeout taint pending_taint startup_taints labels gpu_operator evict device_plugin
        resource kubelet_dir allocate_by cdi_kind replicas dra_only replace_condition replace_status replace_reason
        mark_pods mark_peers mark_peers_for""",
}
RESTART = {
    "agent": "node endpoint listen guest_endpoint state_dir root driver_root",
    "tls": "ca cert key operators",
    "metrics": "endpoint plain_http",
}


def test_a_fault_opens_and_clears_on_timers_alone(agent):
    switch = agent.switch(every="0.1s", recover_after=3)
    assert agent.start().verdict().state == "healthy"
    switch.fail("no licence")
    assert agent.becomes("unhealthy").reason == "no licence"
    switch.mend()
    agent.becomes("healthy")
    assert [event.message for event in agent.events("opened", "cleared")] == [
        "no licence",
        "probe passed 3 times in a row",
    ]


def test_a_fresh_run_includes_its_retries(agent):
    switch = agent.switch(fail_after=2)
    agent.start()
    switch.fail()
    assert agent.client.run().state == "unhealthy"
    assert switch.runs == 3


def test_concurrent_requests_share_a_run_but_never_one_that_began_before_them(agent):
    switch, release = agent.switch(), agent.folder / "release"
    agent.start()
    switch.does(f"touch {release}.waiting; until [ -e {release} ]; do sleep 0.02; done")
    with ThreadPoolExecutor() as pool:
        early = pool.submit(agent.client.run)
        until(release.with_suffix(".waiting").exists)
        switch.fail()
        late = [socket.socket(socket.AF_UNIX) for _ in range(30)]
        for connection in late:
            connection.connect(str(agent.socket))
            connection.sendall(b"NODEVET/1 gate fresh\n")
        agent.verdict()  # asked after them, so they have all been read
        agent.verdict()
        release.touch()
        early.result()
    for connection in late:
        with connection:
            assert connection.recv(100).startswith(b"1 ")
    assert switch.runs == 3


def test_a_stuck_check_delays_no_other_nor_the_exit(agent):
    stuck, other = agent.switch("stuck", every="0.1s", timeout="5m"), agent.switch("other", every="0.1s")
    agent.start()
    pid = agent.folder / "pid"
    stuck.does(f"echo $$ > {pid}; exec sleep 300")
    until(lambda: pid.exists() and pid.read_text())
    runs = stuck.runs
    other.fail()
    agent.becomes("unhealthy")
    assert stuck.runs == runs
    assert agent.stop() == 0
    until(lambda: gone(int(pid.read_text())), "the script to be killed")


def test_the_boot_grace_and_a_repair_by_reboot(agent):
    own_process_table(agent)
    agent.options["boot_grace"] = "5m"
    site, diag = agent.switch("site"), agent.switch("diag", groups=["deep"], every="0.1s")
    site.finds({"outcome": "fail", "code": "bios", "remedy": "reboot"})
    assert agent.start().verdict().faults[0].clears_on == "reboot"
    site.mend()
    assert agent.client.run().state == "unhealthy"
    agent.stop()

    agent.machine.reboot(uptime=10)
    site.fail("not up yet")
    verdict = agent.start(settled=False).client.run()
    assert [fault.code for fault in verdict.faults] == ["bios"] and verdict.waiting_for == ("site",)
    assert diag.runs == 0
    site.mend()
    agent.becomes("healthy")
    assert diag.runs == 1


def test_a_silence_ends_with_no_check_running(agent):
    agent.switch().fail()
    change = agent.start().client.silence("probe", datetime.now(UTC) + timedelta(seconds=3))
    assert change.verdict.state == "degraded"
    agent.becomes("unhealthy")


def test_only_forget_accepts_the_loss_of_hardware_that_was_seen_before(agent, machine):
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    for name, text in {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "rate": "400 Gb/sec (4X NDR)"}.items():
        machine.write(f"{port}/{name}", text)
    agent.options["root"] = machine.root
    agent.check("ib", "infiniband")
    agent.start().stop()
    machine.path("/sys/class/infiniband/mlx5_0").rename(machine.path("/removed"))
    agent.start().becomes("unhealthy")
    assert agent.client.clear(all=True).verdict.state == "unhealthy"
    refused = agent.cli("gate")
    assert refused.returncode == 1 and "clear --forget accepts the loss" in refused.stderr
    assert agent.cli("clear", "--forget", "ib").returncode == 0
    agent.stop()
    assert agent.start().client.run().state == "healthy"


def test_a_reload_adds_and_retires_checks_without_pending(agent):
    agent.switch("old").fail()
    agent.start()
    del agent.checks["old"]
    agent.switch("new").does("sleep 10")
    assert agent.reload().code == "reloaded"
    assert agent.verdict().state == "healthy"
    assert [event.check for event in agent.events("retired")] == ["old"]


def test_a_bad_reload_keeps_the_old_configuration(agent):
    switch = agent.switch()
    agent.start().checks["probe"]["timeuot"] = "1s"
    event = agent.reload()
    assert event.code == "reload-failed" and "did you mean 'timeout'" in event.message
    assert "does not run on the configuration in its files" in agent.cli("status").stdout
    switch.fail()
    assert agent.client.run().state == "unhealthy"


def test_a_change_that_needs_a_restart_is_shown_until_then(agent):
    agent.switch(hosts="gpu017")
    agent.start().options["node"] = "gpu018"
    assert "agent.node needs a restart" in agent.reload().message
    verdict = agent.client.run()
    assert (verdict.node, [check.name for check in verdict.checks]) == ("gpu017", ["probe"])
    agent.options["endpoint"] = agent.folder / "other.sock"
    agent.reload()
    agent.reload()
    assert "agent.node, agent.endpoint needs a restart" in agent.cli("status").stdout
    agent.options |= {"node": "gpu017", "endpoint": agent.socket}
    agent.reload()
    assert agent.verdict().state == "healthy"
    agent.options["node"] = "gpu018"
    agent.reload()
    agent.stop()
    assert (agent.start().verdict().node, agent.verdict().faults) == ("gpu018", ())


def test_every_key_takes_effect_or_needs_a_restart():
    pytest.importorskip("nodevet.schedulers.kubernetes.integration")
    tables = {"agent": settings.AgentOptions, "tls": Tls, "metrics": settings.MetricsOptions, "fleet": FleetOptions}
    tables |= {"repair": settings.RepairOptions, "notify": NotifyOptions, "tests": settings.ActiveTestOptions}
    tables |= {name: wiring.integration(name).options for name in wiring.SCHEDULERS}
    assert {*tables, "checks"} == {*AGENT_TABLES, *wiring.SCHEDULERS}  # a check that differs is replaced
    for name, options in tables.items():
        assert sorted(options.__struct_fields__) == sorted(f"{LIVE.get(name, '')} {RESTART.get(name, '')}".split())

    def all_keys(value):
        def changed(keys):
            return SimpleNamespace(__struct_fields__=keys, **dict.fromkeys(keys, value))

        return SimpleNamespace(**{name: changed(options.__struct_fields__) for name, options in tables.items()})

    expected = [f"{name}.{key}" for name, keys in RESTART.items() for key in keys.split()]
    assert reloading.keys_needing_restart(all_keys("old"), all_keys("new")) == expected


def test_the_agents_other_keys_take_effect(agent):
    agent.switch().fail()
    agent.start().options |= {"mode": "observe", "mirror": agent.folder / "m.json", "nfd_file": agent.folder / "nfd"}
    assert "restart" not in agent.reload().message
    assert agent.verdict().would_be == "unhealthy"
    until(lambda: (agent.folder / "m.json").exists() and (agent.folder / "nfd").exists())


def test_systemd_hears_of_readiness_the_verdict_and_life(agent):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(agent.folder / "notify"))
        systemd.settimeout(20)
        agent.env = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "600000"}
        agent.switch().does('echo "the script sees [$NOTIFY_SOCKET]"; exit 1')
        agent.start(settled=False)  # the socket holds few messages, so read from the start
        heard = []
        while heard.count("WATCHDOG=1") < 2 or "STATUS=unhealthy: the script sees []" not in heard:
            heard.append(systemd.recv(999).decode())
        assert heard[0] == "READY=1"
        assert agent.stop(signal.SIGINT) == 0

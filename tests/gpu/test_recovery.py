"""A real agent and the stand-in: what brings a GPU back, and what must not."""

import queue
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from agents import until
from gpu.standin import LOST, MISMATCH, RECOVERY_ACTION

THIRD = "gpu:0000:5d:00"


class Node:
    def __init__(self, agent, nvml, machine):
        self.agent, self.nvml, self.machine = agent, nvml, machine
        agent.options["root"] = machine.root
        agent.check("gpu", "gpu")
        machine.write("/var/log/kern.log", "")
        agent.check("kernel", "kernel_log", path="/var/log/kern.log")

    def faults(self):
        """After a fresh run of every check."""
        return sorted(f"{fault.subject} {fault.code}" for fault in self.agent.client.run().faults)

    def log_xid(self, text):
        with self.machine.path("/var/log/kern.log").open("a") as log:
            log.write(f"[90000.000000] NVRM: Xid (PCI:0000:5d:00): {text}\n")

    def restart(self):
        self.agent.stop(signal.SIGKILL)
        until(lambda: not self.nvml.attached, "the child to die with the agent")
        self.agent.start()

    def reboot(self):
        self.agent.stop()
        self.machine.reboot()
        self.agent.start()

    def needs_a_reset(self):
        self.nvml.xid(3, 95)
        return self.agent.becomes("unhealthy")


@pytest.fixture
def node(agent, nvml, machine):
    node = Node(agent, nvml, machine)
    agent.start().becomes("healthy")
    return node


def test_one_bad_gpu_leaves_seven_healthy(node):
    verdict = node.needs_a_reset()
    assert [(gpu.index, gpu.uuid) for gpu in verdict.gpus] == list(enumerate(gpu["uuid"] for gpu in node.nvml.gpus))
    assert [gpu.state for gpu in verdict.gpus] == ["healthy"] * 3 + ["unhealthy"] + ["healthy"] * 4
    assert (verdict.gpus[3].serial, verdict.gpus[3].slot) == (node.nvml.gpus[3]["serial"], "module 4")
    assert [node.agent.cli("gate", "--gpus", gpus).returncode for gpus in ("0,1,2,4,5,6,7", "3")] == [0, 1]


@pytest.mark.parametrize("action", [0, None], ids=["always none", "unsupported"])
def test_time_other_events_and_restarts_clear_nothing_and_a_reboot_does(node, action):
    node.nvml.set(3, action=action)
    node.needs_a_reset()
    node.agent.checks["gpu"]["every"] = "0.1s"
    node.agent.reload()
    rounds = node.nvml.attachments
    until(lambda: node.nvml.attachments > rounds + 5, "some rounds")
    node.log_xid("13, pid=1, name=python, Graphics Exception")
    node.nvml.xid(3, 43)
    node.nvml.event(3, RECOVERY_ACTION)
    until(lambda: node.agent.events("job_error"), "the harmless Xid")
    node.nvml.set(4, action=1)
    until(lambda: len(node.faults()) == 2, "another GPU's fault")
    node.nvml.set(4, action=0)
    until(lambda: len(node.faults()) < 2, "that GPU's reset")
    node.restart()
    assert node.faults() == [f"{THIRD} xid-95"]
    node.reboot()
    node.agent.becomes("healthy")


def test_the_action_returning_to_none_clears_and_its_falling_silent_does_not(node):
    node.nvml.set(3, action=1)
    node.needs_a_reset()
    both = [f"{THIRD} recovery-action", f"{THIRD} xid-95"]
    assert node.faults() == both
    node.nvml.set(3, action=None)
    assert node.faults() == both
    node.restart()
    node.nvml.set(3, action=0)
    until(lambda: not node.faults(), "the reset to count")


def test_another_gpu_in_the_slot_clears(node):
    node.needs_a_reset()
    node.nvml.swap(3)
    until(lambda: not node.faults(), "the replacement to count")
    assert node.agent.verdict().gpus[3].uuid == node.nvml.gpus[3]["uuid"]


def test_a_remap_failure_outlives_a_reboot_even_if_it_is_no_longer_told(node):
    node.nvml.set(3, remap_failed=1)
    assert node.faults() == [f"{THIRD} remap-failed"]
    node.nvml.set(3, remap_failed=0)
    node.reboot()
    assert node.faults() == [f"{THIRD} remap-failed"]
    assert node.agent.verdict().remedy == "replace"
    node.nvml.swap(3)
    until(lambda: not node.faults(), "the replacement to count")


@pytest.mark.parametrize("met", [True, False], ids=["seen before", "never seen"])
def test_a_lost_gpu_needs_a_reboot_that_brings_it_back(agent, nvml, machine, met):
    node = Node(agent, nvml, machine)
    nvml.set(3, error=None if met else LOST)
    agent.start()
    nvml.set(3, error=LOST)
    lost = [f"{THIRD if met else 'gpu:index-3'} gpu-lost"]
    assert node.faults() == lost
    node.reboot()
    assert node.faults() == lost
    nvml.set(3, error=None)
    assert node.faults() == lost
    node.reboot()
    assert [gpu.subject for gpu in agent.becomes("healthy").gpus] == [nvml.subject(n) for n in range(8)]


def test_the_agent_lets_go_while_a_reset_is_wanted_by_the_log_alone(node):
    assert node.nvml.attached
    node.log_xid("95, pid=1, name=python, Uncontained: FBHUB. RST: Yes, D-RST: No")
    until(lambda: not node.nvml.attached, "the agent to let go")
    before = node.nvml.attachments
    node.faults()
    assert (node.nvml.attachments > before, node.nvml.attached) == (True, False)
    node.agent.client.clear(all=True)
    until(lambda: node.nvml.attached, "the agent to listen again")


def test_maintenance_lets_go_opens_nothing_and_ends_with_a_pass(node):
    labels = node.agent.client.labels()
    node.agent.client.maintenance(datetime.now(UTC) + timedelta(hours=1))
    before = node.nvml.attachments
    assert not node.nvml.attached
    node.nvml.driver(error=MISMATCH)
    assert (node.faults(), node.nvml.attachments, node.agent.client.labels()) == ([], before, labels)
    node.nvml.driver(error=None, driver="590.44.01")
    node.agent.client.maintenance(None)
    node.agent.becomes("healthy")
    assert node.agent.client.labels()["nvidia.com/cuda.driver-version.full"] == "590.44.01"


def test_the_event_stream_tells_it_all_with_the_remedy(node):
    told, stream = queue.Queue(), node.agent.client.events(0)

    def follow():
        for event in stream:
            if event.subject == THIRD:
                told.put((event.type, event.code, event.remedy))
                if event.type == "cleared":
                    return

    threading.Thread(target=follow, daemon=True).start()
    node.nvml.set(3, action=1)
    node.nvml.event(3, RECOVERY_ACTION)
    assert told.get(timeout=30) == ("opened", "recovery-action", "reset_gpu")
    node.nvml.set(3, action=0)
    node.faults()
    assert [told.get(timeout=30)[0] for _ in range(2)] == ["changed", "cleared"]


@pytest.mark.parametrize("log_first", [True, False])
def test_an_xid_from_both_the_log_and_nvml_is_one_fault(node, log_first):
    line = "79, pid=1, name=python, GPU has fallen off the bus."
    if log_first:
        node.log_xid(line)
        node.agent.becomes("unhealthy")
    node.nvml.xid(3, 79)
    node.nvml.xid(3, 43)
    until(lambda: node.agent.events("job_error"), "NVML's events")
    if not log_first:
        node.log_xid(line)
    assert node.faults() == [f"{THIRD} xid-79"]
    assert len(node.agent.events("opened")) == 1
    assert line in node.agent.verdict().faults[0].evidence


def test_the_demo_runs_and_says_that_it_is_simulated(library, outside_any_job):
    demo = Path(__file__).parents[2] / "tools/demo.py"
    output = subprocess.run([sys.executable, demo], capture_output=True, text=True, check=True, timeout=90).stdout
    assert "simulated" in output.splitlines()[0]
    assert output.index("is unhealthy") < output.rindex("is healthy")


def test_a_user_with_other_libraries_cannot_drain_the_node(node):
    with node.machine.path("/var/log/kern.log").open("a") as log:
        log.write("[90000.000000] NVRM: API mismatch: the client has the version 550.127.05, but\n")
    assert until(lambda: node.agent.events("driver-mismatch"))[0].severity == "warning"


def test_a_sites_word_on_an_xid_holds_for_nvml_too(node):
    (rules := node.agent.folder / "rules.toml").write_text('[xids.109]\nremedy = "restart_job"\n')
    node.agent.checks["kernel"]["rules"] = [rules]
    node.agent.reload()
    node.nvml.xid(3, 109)
    until(lambda: node.agent.events("job_error"))
    assert node.faults() == []


def test_clearing_one_fault_does_not_forgive_dead_links(node):
    node.nvml.set(3, links=(0,) * 18, remap_pending=1)
    assert f"{THIRD} nvlink-down" in node.faults()
    node.agent.client.clear("remap-pending")
    assert f"{THIRD} nvlink-down" in node.faults()


def test_uncorrected_errors_count_across_a_restart(node):
    node.agent.stop(signal.SIGKILL)
    node.nvml.set(3, uncorrected=5)
    node.agent.start()
    assert node.faults() == [f"{THIRD} ecc-uncorrected"]


def test_an_xid_does_not_wait_for_the_poll_that_follows_it(agent, nvml, machine):
    Node(agent, nvml, machine)
    agent.checks["gpu"]["timeout"] = "10m"
    agent.start().becomes("healthy")
    nvml.set(0, hang="GetUUID")
    nvml.xid(3, 95)
    assert [fault.code for fault in agent.becomes("unhealthy").faults] == ["xid-95"]


@pytest.mark.parametrize("action", [3, 5])
def test_an_action_that_ends_by_itself_proves_no_reset(node, action):
    node.nvml.set(3, action=action)
    node.needs_a_reset()
    assert node.faults() == [f"{THIRD} recovery-action", f"{THIRD} xid-95"]
    node.log_xid(f"154, GPU recovery action changed from 0x{action} (Drain) to 0x0 (None)")
    node.nvml.set(3, action=0)
    until(lambda: f"{THIRD} recovery-action" not in node.faults(), "the action to end")
    assert node.faults() == [f"{THIRD} xid-95"]


def test_a_condemned_gpu_takes_its_fault_to_another_slot(node):
    node.nvml.xid(3, 64)
    node.agent.becomes("unhealthy")
    third, fourth = (node.nvml.gpus[index]["uuid"] for index in (3, 4))
    node.agent.stop()
    node.nvml.set(3, uuid=fourth)
    node.nvml.set(4, uuid=third)
    node.machine.reboot()
    moved = node.agent.start().verdict().gpus[4]
    until(lambda: node.faults() == [f"{moved.subject} xid-64"], "the fault to move")
    assert [node.agent.cli("gate", "--gpus", gpu).returncode for gpu in (fourth, third)] == [0, 1]


@pytest.mark.parametrize("loss", ["gpu-missing", "nvlink-down"])
def test_a_loss_opens_again_until_it_is_accepted(node, loss):
    node.agent.stop()
    if loss == "gpu-missing":
        del node.nvml.gpus[3]
        node.nvml.write()
    else:
        node.nvml.set(3, links=(1,) * 12 + (0,) * 6)
    node.agent.start()
    until(lambda: node.faults() == [f"{THIRD} {loss}"], "the loss")
    node.agent.client.clear(all=True)
    (fault,) = node.agent.verdict().faults
    assert fault.code == loss and "clear --forget" in fault.message
    node.agent.client.clear(loss, forget=True)
    node.restart()
    assert not [fault for fault in node.agent.client.run().faults if fault.severity == "critical"]


def test_a_silence_of_one_check_does_not_hide_the_xid_of_the_other(node):
    node.agent.client.silence("kernel", datetime.now(UTC) + timedelta(hours=1))
    node.log_xid("79, GPU has fallen off the bus.")
    node.agent.becomes("degraded")
    node.nvml.xid(3, 79)
    assert [fault.check for fault in node.agent.becomes("unhealthy").faults] == ["gpu"]


def test_a_mig_device_is_refused_only_for_its_own_gpu(agent, nvml, machine):
    for number in (3, 4):
        nvml.set(number, mig=1, slices=[{"uuid": f"MIG-{number}", "attributes": (16, 1, 1, 0, 1, 0, 1, 1, 9984)}])
    Node(agent, nvml, machine)
    agent.start().client.report("it is broken", subject=THIRD)
    names = "MIG-4", "nvidia.com/gpu=MIG-4", "MIG-3", "MIG-unknown"
    assert [agent.cli("gate", "--gpus", name).returncode for name in names] == [0, 0, 1, 1]
    assert [agent.cli("gate", "--json", "--gpus", name).returncode for name in names] == [0, 0, 1, 1]
    agent.stop()
    names = "MIG-4", "nvidia4", "MIG-3", "nvidia3"
    assert [agent.cli("run", "--gpus", name, "true").returncode for name in names] == [0, 0, 75, 75]

"""A real agent keeps a log's fault through reloads, storms, stalls and steps of the clock, and rides out a failover."""

import bz2
import gzip
import lzma
import signal
import socket

import pytest
from agents import patched, until
from kernel_logs import NFS_LOST, XID_79, KernelLog


@pytest.fixture
def log(agent, machine):
    return KernelLog(agent, machine)


def codes(agent):
    return [fault.code for fault in agent.client.run().faults]


def lustre_lost(number):
    target = f"scratch-OST{number:04x}"
    return f"Lustre: {target}-osc-ffff8881: Connection to {target} (at 10.0.0.1@o2ib) was lost; operations will wait"


def lustre_back(number):
    return f"Lustre: scratch-OST{number:04x}-osc-ffff8881: Connection restored to 10.0.0.2@o2ib (at 10.0.0.2@o2ib)"


def test_a_rename_brings_no_cleared_fault_back_and_loses_no_open_one(agent, log):
    agent.start()
    log.write(XID_79)
    agent.becomes("unhealthy")
    agent.client.clear("xid-79")
    agent.checks["dmesg"] = agent.checks.pop("kernel")
    agent.reload()
    assert codes(agent) == []
    log.write(XID_79)
    agent.becomes("unhealthy")
    agent.stop()
    agent.checks["syslog"] = agent.checks.pop("dmesg")
    assert [fault.check for fault in agent.start().client.run().faults] == ["syslog"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("XFS (sdb1): Corruption detected. Unmount and run xfs_repair", "fs-corrupt"),
        ("XFS (sdb1): Corruption of on-disk metadata (0x8) detected", "fs-corrupt"),
        ("BTRFS critical (device sdc1): corrupt leaf: root=5 block=30408704 slot=3, bad key order", "fs-corrupt"),
        ("md/raid1:md0: Disk failure on sdb1, disabling device.", "raid-degraded"),
    ],
)
def test_a_reboot_mends_no_disk(agent, machine, log, line, code):
    agent.start()
    log.write(line)
    assert codes(agent) == [code]
    agent.stop()
    machine.reboot()
    assert codes(agent.start()) == [code]
    agent.client.clear(code)
    assert codes(agent) == []


@pytest.mark.parametrize("targets", [100, 1500])
def test_an_xid_among_failovers_is_kept(agent, log, targets):
    agent.start()
    log.write(*map(lustre_lost, range(targets)), XID_79, *map(lustre_back, range(targets)))
    until(lambda: codes(agent) == ["xid-79"], "only the Xid to be left")


def test_a_target_that_reconnects_keeps_no_work_out_and_one_that_stays_away_does(agent, log):
    agent.start()
    log.write(lustre_lost(1))
    assert agent.cli("gate", "--fresh").returncode == 0
    log.write(lustre_back(1), lustre_lost(2))
    agent.becomes("unhealthy")
    assert [event.subject for event in agent.events("opened")] == ["lustre:scratch-OST0002"]


def test_a_mounts_patience_holds_for_the_lines_about_its_server(agent, machine, log):
    mounted = "{0} 1 0:{0} / /{1} rw - nfs {1}:/export rw\n"
    machine.write("/proc/self/mountinfo", mounted.format(2, "homes") + mounted.format(3, "apps"))
    for name, fail_for in (("homes", "3m"), ("apps", "0s")):
        machine.path(name).mkdir()
        agent.check(name, "mount", path=f"/{name}", fail_for=fail_for)
    agent.start()
    log.write(NFS_LOST, NFS_LOST.replace("homes", "apps"))
    assert [fault.subject for fault in agent.becomes("unhealthy").faults] == ["nfs:apps"]


@pytest.mark.parametrize("module", [gzip, bz2, lzma, None])
def test_a_log_that_is_rotated_and_compressed_under_a_stalled_agent(agent, log, module):
    log.write("an ordinary line")
    agent.start().process.send_signal(signal.SIGSTOP)
    log.write(XID_79)
    ending = {gzip: "gz", bz2: "bz2", lzma: "xz", None: "zst"}[module]
    packed = module.compress(log.path.read_bytes()) if module else b"(\xb5/\xfd"
    log.path.with_name(f"kern.log.1.{ending}").write_bytes(packed)
    log.path.unlink()
    log.write("the first line of the new file")
    agent.process.send_signal(signal.SIGCONT)
    assert codes(agent) == ["xid-79" if module else "log-overrun"]


def test_this_boots_line_counts_after_the_clock_was_set_forward(agent, machine, log):
    machine.reboot(uptime=600)
    log.write("[    0.000000] Linux version 6.8.0 (builder@host) #1 SMP", ago=3600 + 600)
    log.write(f"[  300.000000] {XID_79}", ago=3600 + 300)
    assert codes(agent.start()) == ["xid-79"]


@pytest.mark.parametrize("source", ["log", "script"])
def test_a_gate_that_was_queued_while_the_agent_was_stopped_gets_todays_answer(agent, log, source):
    switch = agent.switch()
    agent.start().process.send_signal(signal.SIGSTOP)
    with socket.socket(socket.AF_UNIX) as gate:
        gate.connect(str(agent.socket))
        gate.sendall(b"NODEVET/1 gate\n")
        log.write(XID_79) if source == "log" else switch.fail()
        agent.process.send_signal(signal.SIGCONT)
        gate.settimeout(30)
        assert gate.recv(999).startswith(b"1 ")


@pytest.mark.parametrize("uptime", [40, 900])
def test_a_line_of_an_earlier_boot_is_known_by_the_uptime_that_begins_again(agent, machine, log, uptime):
    machine.reboot(uptime=3600)
    log.write(f"[{uptime:5}.000000] {XID_79}", ago=3600 + 300)
    log.write("[   12.500000] an ordinary line", "[ 3000.000000] another", ago=590)
    assert codes(agent.start()) == []


def test_a_gate_waits_for_the_end_of_a_backlog(agent, log):
    agent.start().process.send_signal(signal.SIGSTOP)
    log.write(*map(lustre_lost, range(300)), *map(lustre_back, range(300)), *["an ordinary line"] * 20_000, XID_79)
    agent.process.send_signal(signal.SIGCONT)
    assert agent.cli("gate").returncode == 1


def write_storm_and_fault(log):
    log.write(*(f"Out of memory: Killed process {number} (python)" for number in range(20_000)), XID_79)


def test_a_fresh_run_reads_past_a_storm_that_outlasts_a_plain_gates_wait(agent, log):
    agent.start(prefix=patched("from nodevet.agent import runner; runner.CATCH_UP = 0"))
    agent.process.send_signal(signal.SIGSTOP)
    write_storm_and_fault(log)
    agent.process.send_signal(signal.SIGCONT)
    assert codes(agent) == ["xid-79"]


def test_the_fallback_reads_past_a_storm_that_came_after_the_agents_death(agent, log):
    agent.start().stop(signal.SIGKILL)
    write_storm_and_fault(log)
    done = agent.cli("run", "--config", agent.config, "--", "true")
    assert done.returncode == 75 and "Xid 79" in done.stderr, done.stderr

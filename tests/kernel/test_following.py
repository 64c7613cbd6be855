"""The agent on a live log. Its timer is an hour, so what it sees it was woken for."""

import asyncio
import gzip
import json
import os
import shutil
import signal
import socket
import tarfile

import pytest
from agents import nodevet, until
from kernel_logs import NFS_LOST, XID_48, XID_79, XID_95, KernelLog
from machine import brief, make, run

from nodevet.checks import kernel_log
from nodevet.checks.attempt import attempt
from nodevet.host import Host
from nodevet.host.kmsg import DEVICE, Kmsg


@pytest.fixture
def log(agent, machine):
    return KernelLog(agent, machine)


def lost(slot):
    return XID_79.replace("3b", f"{slot:02x}")


def slots(agent):
    return [int(event.subject.split(":")[2], 16) for event in agent.events("opened") if event.code == "xid-79"]


def test_a_line_opens_a_fault_that_only_a_reboot_clears(agent, machine, log):
    assert agent.start().verdict().state == "healthy"
    log.write(XID_79)
    (fault,) = agent.becomes("unhealthy").faults
    assert (fault.subject, fault.code, fault.scope, fault.clears_on) == ("gpu:0000:3b:00", "xid-79", "node", "reboot")
    agent.stop()
    assert agent.start().client.run().state == "unhealthy"
    agent.stop()
    machine.reboot()
    agent.start().becomes("healthy")


def test_a_restart_neither_misses_nor_repeats_a_line(agent, log):
    agent.start()
    log.write(lost(1))
    agent.becomes("unhealthy")
    agent.client.clear(all=True)
    agent.stop(signal.SIGKILL)
    log.write(lost(2), XID_95)
    verdict = agent.start().client.run()
    assert slots(agent) == [1, 2]
    assert [fault.severity for fault in verdict.faults] == ["critical", "critical"]


@pytest.mark.parametrize("running", [True, False], ids=["running", "stopped"])
@pytest.mark.parametrize("way", ["rename", "copytruncate"])
def test_rotation_loses_nothing(agent, log, way, running):
    agent.start()
    log.write("an ordinary line", lost(1))
    until(lambda: slots(agent))
    if not running:
        agent.stop()
    old = log.path.with_name("kern.log.1")
    log.write(lost(2))
    if way == "rename":
        log.path.rename(old)
        log.path.touch()
        log.write(lost(3), to=old)  # the syslog daemon has not reopened it yet
    else:
        log.write(lost(3))
        shutil.copy(log.path, old)
        os.truncate(log.path, 0)
    log.write(lost(4))
    if not running:
        agent.start()
    until(lambda: 4 in slots(agent))
    log.write(lost(5))
    until(lambda: 5 in slots(agent))
    assert slots(agent) == [1, 2, 3, 4, 5] and not agent.events("log-overrun")


def test_a_log_that_was_cut_while_no_agent_read_it_is_reported(agent, log):
    log.write("an ordinary line")
    agent.start().stop()
    log.path.write_text("")
    log.write(lost(1))
    assert {fault.code for fault in agent.start().client.run().faults} == {"xid-79", "log-overrun"}


def test_half_a_line_waits_for_the_rest(agent, log):
    agent.start()
    with log.path.open("a", buffering=1) as file:
        file.write(XID_79[:30])
        file.flush()
        assert agent.client.run().state == "healthy"
        file.write(XID_79[30:] + "\n")
    assert agent.becomes("unhealthy").faults[0].code == "xid-79"


def test_a_first_start_passes_over_earlier_boots_and_doubts_old_resets(agent, log):
    log.write(lost(1), ago=2 * 86400)
    log.write(lost(2), "Linux version 6.8.0 (builder@host) #1 SMP", XID_95, ago=3600)
    (fault,) = agent.start().verdict().faults
    assert (fault.code, fault.severity, fault.remedy) == ("xid-95", "warning", "reset_gpu")
    log.write(XID_95)
    agent.becomes("unhealthy")


def test_user_space_cannot_drain_the_node(agent, log):
    agent.start()
    for tag in ("alice", "kernel[4242]", "root: kernel"):
        log.write(XID_79, tag=tag)
    log.write(f"a[1]: segfault at 0 ip 0 sp 0 error 4 in x#012{XID_79}#012[400000+1000]")
    assert agent.client.run().state == "healthy"


def test_a_recovery_line_clears_its_fault(agent, log):
    agent.start()
    log.write("nfs: server homes not responding, still trying")
    assert agent.becomes("unhealthy").faults[0].shared
    log.write("nfs: server other OK")
    assert agent.client.run().state == "unhealthy"
    log.write("nfs: server homes OK")
    agent.becomes("healthy")


def test_a_storm_is_one_fault_and_a_short_history(agent, log):
    agent.start()
    log.write(*[XID_95, "NVRM: Xid (PCI:0000:5e:00): 13, Graphics Exception"] * 10_000, lost(1))
    assert agent.cli("gate").returncode in (0, 1)
    until(lambda: slots(agent))
    assert len(agent.verdict().faults) == 2 and len(agent.events()) < 12


def test_maintenance_excuses_what_the_work_causes_and_pauses_the_checks(agent, log):
    switch = agent.switch()
    assert agent.start().cli("maintenance", "--for", "1h", "--reason", "new driver").returncode == 0
    log.write("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x26:0x56:1474)", NFS_LOST)
    switch.fail()
    refused = agent.cli("gate", "--fresh")
    assert refused.returncode == 1 and "in maintenance until" in refused.stderr
    agent.stop()
    assert agent.start().verdict().maintenance and switch.runs == 1
    switch.mend()
    assert agent.cli("maintenance", "--end").returncode == 0
    agent.becomes("healthy")
    assert switch.runs == 2 and len(agent.events("nfs-not-responding")) == 1


def test_maintenance_does_not_excuse_bad_hardware(agent, log):
    agent.start().cli("maintenance", "--for", "1h")
    log.write(XID_48)
    agent.becomes("unhealthy")
    agent.cli("maintenance", "--end")
    assert [fault.code for fault in agent.client.run().faults] == ["xid-48"] and agent.cli("gate").returncode == 1


def test_a_bundle_holds_the_fault_the_history_and_the_log(agent, log, tmp_path):
    agent.start()
    log.write("the line before", XID_79)
    agent.becomes("unhealthy")
    target = tmp_path / "b.tar.gz"
    assert agent.cli("bundle", "-o", target).returncode == 0
    with tarfile.open(target) as archive:
        files = {os.path.basename(entry.name): archive.extractfile(entry).read().decode() for entry in archive}
    assert XID_79 in files["summary.txt"] and "the line before" in files["kernel.log"]
    assert "xid-79" in files["history.jsonl"] and json.loads(files["verdict.json"])["state"] == "unhealthy"
    assert agent.cli("bundle", "-o", target).returncode == 2 and gzip.decompress(target.read_bytes())


def test_a_missing_log_is_skipped_by_default_and_unknown_if_named(agent, machine):
    assert brief(machine.run(make("kernel_log"))) == ["skip node"]
    assert brief(machine.run(make("kernel_log", path="/var/log/kern.log"))) == ["unknown node"]
    agent.check("kernel", "kernel_log", rules=["absent.toml"])
    assert nodevet("doctor", "--config", agent.write()).returncode == 2


@pytest.mark.skipif(not os.access("/dev/kmsg", os.R_OK) or os.geteuid() != 0, reason="needs the kernel's log")
def test_the_real_device_is_read_to_its_end():
    check = make("kernel_log", path="/dev/kmsg")
    assert run(check)[-1].outcome == "pass"
    assert isinstance(check.notes.data["cursor"]["position"], int)


def test_the_device_by_its_sequence_numbers(machine, monkeypatch):
    """A packet socket stands in for /dev/kmsg, which tests must not write to."""
    kernels = []

    def open_with_backlog(path):
        kernel, ours = socket.socketpair(type=socket.SOCK_SEQPACKET)
        kernels.append(kernel)
        for record in ring:
            kernel.send(record)
        ours.setblocking(False)
        return Kmsg(ours.detach())

    async def a_device(self, subject, function, path):
        return 0o020644, DEVICE, 0, 0

    def record(number, message, priority=4):
        return f"{priority},{number},{number}000,-;{message}\n SUBSYSTEM=pci\n".encode()

    monkeypatch.setattr(kernel_log.Kmsg, "open", open_with_backlog)
    monkeypatch.setattr(Host, "probe", a_device)
    ring = [record(7, "ordinary"), record(8, lost(1)), record(9, lost(2), priority=12)]

    async def main():
        host, check = Host(machine.root), make("kernel_log")
        assert brief(await attempt(check, host)) == ["fail gpu:0000:01:00 xid-79", "pass node"]
        news = asyncio.create_task(check.wait_for_data())
        ring.append(record(10, lost(3)))
        kernels[0].send(ring[-1])
        await news
        assert brief(await attempt(check, host)) == ["fail gpu:0000:03:00 xid-79", "pass node"]
        await check.release()

        restarted = make("kernel_log")
        restarted.notes = check.notes
        ring.append(record(15, lost(4)))
        assert brief(await attempt(restarted, host)) == [
            "fail gpu:0000:04:00 xid-79",
            "warn node log-overrun",
            "pass node",
        ]
        machine.reboot()
        ring[:] = [record(0, XID_95)]
        fresh, _ = await attempt(restarted, host)
        assert fresh.code == "xid-95" and not fresh.occurrence.unconfirmed
        await restarted.release()

    asyncio.run(main())
    for kernel in kernels:
        kernel.close()


def test_an_empty_log_that_was_filled_copied_and_cut_loses_nothing(agent, log):
    agent.start().stop()
    log.write(lost(1))
    shutil.copy(log.path, log.path.with_name("kern.log.1"))
    os.truncate(log.path, 0)
    agent.start().client.run()
    agent.client.clear(all=True)
    log.write(lost(2))
    agent.client.run()
    assert slots(agent) == [1, 2]

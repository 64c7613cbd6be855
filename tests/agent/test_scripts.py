"""What a site's script can and can't do to a running agent."""

import os
import signal
from pathlib import Path

import pytest
from agents import until
from machine import brief, make, run
from processes import gone


def test_odd_device_fields_do_not_break_the_verdict(agent):
    switch = agent.switch()
    switch.finds({"outcome": "fail", "subject": "gpu:3b:00", "device": {"uuid": "G\udcff", "index": -1}})
    assert agent.start().verdict().gpus[0].state == "unhealthy"


def test_leaving_a_subject_out_of_a_list_of_passes_clears_nothing(agent):
    switch, good = agent.switch(), {"outcome": "pass", "subject": "disk:a"}
    switch.finds(good, {"outcome": "fail", "subject": "disk:b"})
    agent.start()
    switch.finds(good)
    assert agent.client.run().state == "unhealthy"
    switch.finds(good, {"outcome": "pass", "subject": "disk:b"})
    assert agent.client.run().state == "healthy"


def test_a_script_does_not_outlive_kill_9(agent):
    pid = agent.folder / "pid"
    agent.switch(timeout="5m").does(f"sleep 300 & echo $! > {pid}; wait")
    agent.start(settled=False)
    grandchild = until(lambda: pid.exists() and pid.read_text().strip())
    until(lambda: Path(f"/proc/{grandchild}/cmdline").read_text().startswith("sleep"))
    agent.verdict()  # so the agent has finished starting it
    agent.stop(signal.SIGKILL)
    until(lambda: gone(grandchild))


def test_a_bad_deployment_is_unknown(tmp_path):
    crlf = tmp_path / "crlf"
    crlf.write_bytes(b"#!/usr/bin/env sh\r\nexit 0\r\n")
    crlf.chmod(0o755)
    for command in (["sh", f"{tmp_path}/missing.sh"], [str(crlf)], ["sh", "-c", "true; no-such-program"]):
        assert brief(run(make("script", command=command))) == ["unknown node"]


def test_a_mild_finding_does_not_hide_a_bad_exit_status():
    script = """echo '{"outcome": "warn", "subject": "fan:1"}'; echo PSU dead >&2; exit 2"""
    findings = run(make("script", command=["sh", "-c", script], convention="nagios"))
    assert [(finding.outcome, finding.message) for finding in findings][1:] == [("fail", "PSU dead")]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root refuses")
def test_root_refuses_another_users_script_behind_a_wrapper(tmp_path):
    theirs = tmp_path / "theirs"
    theirs.write_text("#!/bin/sh\n")
    os.chown(theirs, 54321, 0)
    assert brief(run(make("script", command=["test", "-e", str(theirs)]))) == ["pass node"]
    theirs.chmod(0o755)
    assert "root refuses" in run(make("script", command=["taskset", "-c", "0", str(theirs)]))[0].message

"""What `check_ps_service` and its kin do about a finding, beyond what test_processes.py shows."""

import os
import signal
import subprocess

import pytest
from agents import until

from nodevet.host import ps_probes


@pytest.fixture
def log(machine, tmp_path):
    """What the actions write. The made-up host runs only `init`."""
    machine.write("/proc/1/stat", "1 (init) S 0 0 0 0 0 0 0 0 0 0 0 0 0 0 20 0 1 0 1 0 0")
    machine.write("/proc/1/cmdline", "init")
    (tmp_path / "service").write_text(f'#!/bin/sh\necho "$1 $2" >>{tmp_path}/log\n')
    (tmp_path / "service").chmod(0o755)
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.mark.parametrize(
    ("words", "ending", "done"),
    [
        ("-S munged", "not running; start in progress", ["munged start"]),
        ("-c munged", "not running; cycle in progress", ["munged stop", "munged start"]),
        ("-e 'echo mine >>{log}' munged", '" in progress', ["mine"]),
        ("-s init", "running; stop in progress", ["init stop"]),
        ("-E 'echo mine >>{log}' init", '" in progress', ["mine"]),
        ("-v -e 'echo mine >>{log}; false' munged", '" failed', ["mine"]),
        ("-V -s init", "stop succeeded, but it still runs", ["init stop"]),
    ],
)
def test_the_line_fails_and_its_action_outlives_it(nhc, log, words, ending, done):
    line = f"check_ps_service {words.format(log=log)}"
    (failure,) = nhc(line, acts=True, NODEVET_SERVICE=str(log.with_name("service"))).failures
    assert failure.message.endswith(ending)
    until(lambda: log.read_text().splitlines() == done, "the action")


def test_a_parent_of_the_same_owner_is_killed_too(nhc, machine):
    family = "sh -c 'sleep 60 >/dev/null & echo $$ $!; exec >/dev/null; wait; exec sleep 60' &"
    parent, child = map(int, subprocess.check_output(["sh", "-c", family]).split())
    machine.path("/proc/self").rename(machine.path("/old-self"))
    for name in ("self", parent, child):
        machine.path(f"/proc/{name}").symlink_to(f"/proc/{name}")

    def lives(pid):
        return bool(ps_probes.stat("/proc", pid))

    try:
        until(lambda: machine.path(f"/proc/{child}/cmdline").read_bytes().startswith(b"sleep"), "the child")
        (failure,) = nhc("check_ps_mem -A -m sleep -K 1k", acts=True).failures
        assert failure.message.endswith(f"; killed process ID {parent} (SIGKILL); killed process ID {child} (SIGKILL)")
        until(lambda: not (lives(parent) or lives(child)), "both to end")
    finally:
        for pid in filter(lives, (parent, child)):
            os.kill(pid, signal.SIGKILL)

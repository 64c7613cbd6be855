import os
import sys

import msgspec
import pytest
from checks.parts import eventually, state_of, task
from machine import brief, make, run

from nodevet.checks.notes import Notes


def later(machine, check, seconds=300):
    machine.time += seconds
    return brief(machine.run(check))


def test_a_task_that_never_runs_is_stuck_after_the_duration(machine):
    check = make("stuck_tasks")
    assert check.severity == "warning"
    task(machine, 40, "python", "D")
    task(machine, 41, "ls", "D")
    assert later(machine, check) == later(machine, check, 299) == ["pass node"]
    machine.time += 1
    [finding] = machine.run(check)
    assert finding.message.endswith("has been stuck in state D (rpc_wait_bit_killable) for 5m, as have 1 more")
    assert "python (pid 40)" in finding.evidence
    task(machine, 40, "python")
    task(machine, 41, "ls")
    assert later(machine, check) == ["pass node"]
    assert not check.notes.seen


@pytest.mark.parametrize("change", [{"switches": 8}, {"started": 200}], ids=["busy with I/O", "another process"])
def test_being_in_that_state_at_each_look_is_not_enough(machine, change):
    check = make("stuck_tasks")
    task(machine, 40, "dd", "D")
    machine.run(check)
    task(machine, 40, "dd", "D", **change)
    assert later(machine, check) == ["pass node"]


def test_kernel_threads_frozen_tasks_and_ignored_names_do_not_count(machine):
    check = make("stuck_tasks", ignore="a-patient-backup-agent")
    task(machine, 2, "kworker/0:1", "D", flags=0x208040)
    task(machine, 3, "a-patient-backup-agent", "D")
    task(machine, 4, "paused", "D")
    machine.write("/proc/4/wchan", "__refrigerator")
    assert later(machine, check) == later(machine, check) == ["pass node"]


@pytest.mark.parametrize(
    ("leader", "threads", "outcome"), [("Z", False, "fail"), ("S", False, "pass"), ("S", True, "fail")]
)
def test_threads(machine, leader, threads, outcome):
    check = make("stuck_tasks", threads=threads)
    task(machine, 40, "python", leader, threads=2)
    task(machine, 41, "cuda-EvtHandlr", "D", of=40)
    machine.run(check)
    assert later(machine, check)[0].startswith(outcome)


def test_a_restart_of_the_agent_is_no_recovery(machine):
    before, after = make("stuck_tasks"), make("stuck_tasks")
    task(machine, 40, "python", "D")
    machine.run(before)
    after.notes = msgspec.json.decode(msgspec.json.encode(before.notes), type=Notes)
    assert later(machine, after) == ["fail node tasks-stuck"]


def test_a_real_task_in_that_state(tmp_path, spawn):
    # The parent of a vfork sleeps so until the child's exec, and this child first waits at a pipe.
    os.mkfifo(pipe := tmp_path / "pipe")
    actions = f"[(os.POSIX_SPAWN_OPEN, 0, {str(pipe)!r}, os.O_RDONLY, 0)]"
    child = spawn(
        sys.executable, "-c", f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={actions})"
    )
    check, times = make("stuck_tasks"), iter(range(0, 10**9, 300))

    def reported():
        return f"(pid {child.pid})" in run(check, "/", lambda: next(times))[0].evidence

    try:
        eventually(reported)
        assert state_of(child.pid) == "D"
    finally:
        pipe.write_text("")
    child.wait()
    assert not reported()

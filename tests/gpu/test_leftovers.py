"""Processes that a finished job has left on a GPU."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from checks.parts import script
from machine import make

THIRD = "gpu:0000:5d:00"
LEFT = [f"warn {THIRD} gpu-leftover"]


def process(machine, pid, name, *, parent=1, state="S", title="", cgroup="/", environ=""):
    machine.write(f"/proc/{pid}/stat", f"{pid} ({name[:15]}) {state} {parent} {'0 ' * 20}\n")
    machine.write(f"/proc/{pid}/cmdline", title or name)
    machine.write(f"/proc/{pid}/cgroup", f"0::{cgroup}\n")
    machine.write(f"/proc/{pid}/environ", f"HOME=/\0{environ}\0")


@pytest.fixture(autouse=True)
def one_process(nvml):
    nvml.set(3, processes=1, pids=[500])


def test_an_orphan_is_left_over_once_its_job_has_no_step_here(rig, machine):
    process(machine, 500, "train.py", environ="SLURM_JOB_ID=41")
    process(machine, 90, "slurmstepd", title="slurmstepd: [41.batch]")
    assert rig.poll() == rig.poll() == []
    process(machine, 90, "slurmstepd", title="slurmstepd: [411.batch]")
    assert rig.poll() == LEFT
    [finding] = [each for each in rig.findings if each.code]
    assert finding.message == "GPU 3 (0000:5d:00) is held by what a finished job left: train.py (pid 500)"
    assert finding.evidence == "pid 500 is from job 41"


def test_whose_process_it_is(rig, machine):
    process(machine, 80, "salloc")
    process(machine, 81, "slurmd")
    process(machine, 90, "slurmstepd", title="slurmstepd: [42.extern]")
    old = {"environ": "SLURM_JOB_ID=41"}
    for name, facts, expected in [
        ("python", {"cgroup": "/system.slice/slurmstepd.scope/job_41/step_0/user/task_0"}, LEFT),
        ("python", {"cgroup": "/slurm/uid_1000/job_42/step_extern", **old}, []),
        ("python", {"parent": 80, **old}, []),
        ("python", {"cgroup": "/kubepods.slice/pod1", **old}, []),
        ("python", {"environ": "SLURM_JOB_ID=--all"}, []),
        ("python", {}, []),
        ("gpu_burn", {"parent": 81, **old}, []),
        ("nvidia-cuda-mps-server", {"environ": "SLURM_JOB_ID=41\0SLURM_SCRIPT_CONTEXT=prolog_slurmd"}, []),
    ]:
        process(machine, 500, name, **facts)
        assert rig.poll() == expected, facts


def test_a_test_of_ours_is_no_leftover_whatever_it_got_from_the_agent(rig, machine):
    rig.check.neighbours = [make("script", command=["true"], groups=["deep"])]
    process(machine, 499, "launcher", parent=os.getpid())
    process(machine, 500, "python", parent=499, environ="SLURM_JOB_ID=41")
    assert rig.poll() == []
    process(machine, 500, "python", environ="SLURM_JOB_ID=41")
    assert rig.poll() == LEFT


def test_a_zombie_that_still_holds_the_gpu_at_the_next_poll(rig, machine):
    process(machine, 500, "python", state="Z")
    assert (rig.poll(), rig.poll(after=1), rig.poll()) == ([], [], LEFT)


def test_ending_it_takes_the_option_and_slurms_word(rig, nvml, machine, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    with subprocess.Popen(["sleep", "600"]) as child:
        try:
            process(machine, child.pid, "sleep", environ="SLURM_JOB_ID=41")
            nvml.set(3, pids=[child.pid])
            over = f"echo 41 COMPLETING {int(time.time()) + 2}"
            script(tmp_path / "bin/squeue", over)
            rig.host.may_act = True
            rig.restart(end_leftovers=True)
            assert rig.poll() == LEFT  # it started at another time, so that id is another process here
            machine.write(f"/proc/{child.pid}/stat", Path(f"/proc/{child.pid}/stat").read_text())
            for may_act, options in [
                (True, {}),
                (True, {"end_leftovers": True, "codes": {"gpu-leftover": "ignore"}}),
                (False, {"end_leftovers": True}),
            ]:
                rig.host.may_act = may_act
                rig.restart(**options)
                assert rig.poll() == LEFT
            rig.host.may_act = True
            earlier = f"echo 41 COMPLETED {int(time.time()) - 3600}"
            for answer in (over.replace("COMPLETING", "RUNNING"), earlier, "true", "exit 1"):
                script(tmp_path / "bin/squeue", answer)
                assert rig.poll() == LEFT
            assert child.poll() is None
            script(tmp_path / "bin/squeue", over)
            assert rig.poll() == [f"warn {THIRD} gpu-leftover-ended"]
            assert child.wait(60) == -9
        finally:
            child.kill()

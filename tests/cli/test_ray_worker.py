"""What needs no Ray."""

import json
import os

import pytest
from agents import Switch, nodevet
from nvrx_caller import gpu_findings

from nodevet.schedulers.ray.launch import LABELS, RayCommand


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--", "--head"], "start the head with"),
        (["--", "--num-cpus=1"], "say where the head is"),
        (["--", "/no/ray", "start", "--address=h:1"], "/no/ray was not found"),
        (["--every", "0s", "--", "--address=h:1"], "--every must be at least"),
        (["--pool", "a b", "--", "true", "start", "--address=h:1"], "not a pool's name"),
    ],
)
def test_a_mistake_is_named(args, words):
    done = nodevet("ray", "worker", *args)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_a_bad_node_starts_nothing_and_a_failed_start_gives_rays_status(tmp_path):
    health, ray = Switch(tmp_path, "health"), Switch(tmp_path, "ray")
    ray.does("exit 7")
    command = (
        "ray",
        "worker",
        "--no-rejoin",
        "--health-check",
        health.script,
        "--",
        ray.script,
        "start",
        "--address=h:1",
    )
    assert (nodevet(*command).returncode, ray.runs) == (7, 1)
    health.fail()
    assert (nodevet(*command).returncode, ray.runs) == (75, 1)


def test_the_users_labels_and_gpu_count_stand():
    launch = RayCommand.parse(["true", "start", "--address", "h:1", "--block", "--num-gpus", "2", "--labels=a/b=mine"])
    assert launch.argv(["x", "y", "z"])[-1] == "--num-gpus=2"
    assert json.loads(launch.environment({"a/b": "ours", "c": "d"}, None, {})[LABELS]) == {"c": "d"}


def test_a_worker_gets_only_good_gpus_of_its_own_allocation(agent):
    agent.switch().finds(*gpu_findings("pass", "pass", "fail", "pass"))
    ray = Switch(agent.folder, "ray")
    ray.does(f"echo $CUDA_VISIBLE_DEVICES > {agent.folder}/given; exit 7")
    env = os.environ | {"SLURM_JOB_GPUS": "2,3", "CUDA_VISIBLE_DEVICES": "2,3" if os.geteuid() else "0,1"}
    start = "--no-rejoin", "--", ray.script, "start", "--address=h:1"
    assert nodevet("ray", "worker", "--endpoint", agent.start().socket, *start, env=env).returncode == 7
    assert (agent.folder / "given").read_text() == "GPU-3\n"

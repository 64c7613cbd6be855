"""Which GPUs a job has, by its environment."""

import pytest

from nodevet.api.job_gpus import JobGpus

NAMES = {name: f"{name}_VISIBLE_DEVICES" for name in ("CUDA", "HIP", "NVIDIA", "ROCR")}


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({}, None),
        ({"CUDA": " 1, 3"}, ["1", "3"]),
        *(({"CUDA": none}, []) for none in ("", "-1", "NoDevFiles")),
        ({"NVIDIA": "GPU-a,GPU-b"}, ["GPU-a", "GPU-b"]),
        ({"NVIDIA": "none"}, []),
        *(({"NVIDIA": unsaid}, None) for unsaid in ("all", "ALL", "void", "")),
        ({"NVIDIA": "all", "CUDA": "2"}, ["2"]),
        ({"NVIDIA": "GPU-b", "CUDA": "0"}, ["GPU-b"]),  # the container's first, and not the node's
        ({"NVIDIA": "GPU-b,GPU-a", "CUDA": "0"}, ["GPU-b", "GPU-a"]),  # either may be its first
        ({"NVIDIA": "GPU-b,GPU-a", "CUDA": "GPU-a"}, ["GPU-a"]),
        ({"NVIDIA": "10,2", "CUDA": "0"}, ["2"]),
        ({"CUDA": "0", "HIP": "2"}, ["0", "2"]),
        ({"ROCR": "3,1"}, ["3", "1"]),
        ({"ROCR": "3,1", "HIP": "0"}, ["3"]),
        ({"ROCR": "2,3", "CUDA": "2,3"}, ["2", "3"]),  # as Slurm sets them
        ({"ROCR": "", "CUDA": "1"}, ["1"]),
        ({"NVIDIA": "none", "ROCR": "1"}, ["1"]),
    ],
)
def test_the_environment_names_them(variables, gpus):
    environment = {NAMES.get(name, name): value for name, value in variables.items()}
    assert JobGpus.from_environment(environment, []).visible == gpus


def test_slurms_numbers_are_for_an_agent_that_sees_the_whole_node():
    environment = {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "4,5", "SLURM_STEP_GPUS": "5"}
    gpus = JobGpus.from_environment(environment, [])
    assert (gpus.as_seen(confined=True), gpus.as_seen(confined=False)) == (["0"], ["5"])


def test_a_container_with_no_variable_has_the_gpus_of_its_device_nodes():
    devices = ["null", "nvidia3", "nvidia-uvm", "nvidiactl"]
    assert JobGpus.from_environment({"NVIDIA_VISIBLE_DEVICES": "void"}, devices).visible == ["nvidia3"]
    assert JobGpus.from_environment({}, devices).visible is None

"""For a healthy machine with NVIDIA GPUs: `pytest -m gpu`. They only read, and `nvidia-smi` is the witness."""

import shutil
import subprocess

import pytest
from agents import until

from nodevet.model import Subject

pytestmark = pytest.mark.gpu


@pytest.fixture
def listed(outside_any_job):
    """One row for each GPU."""
    fields = ["index", "uuid", "pci.bus_id", "name", "vbios_version", "memory.total", "driver_version", "compute_cap"]
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    done = shutil.which("nvidia-smi") and subprocess.run(command, capture_output=True, text=True, timeout=100)
    if not done or done.returncode or not done.stdout.strip():
        pytest.skip("needs an NVIDIA GPU")
    return [dict(zip(fields, line.split(", "), strict=True)) for line in done.stdout.splitlines()]


@pytest.fixture
def watching(listed, agent):
    agent.check("gpu", "gpu", count=len(listed), fail_after=2)
    return agent.start()


def test_every_gpu_is_listed_and_well(listed, watching):
    verdict = watching.client.run()
    assert [check.outcome in ("pass", "warn") for check in verdict.checks] == [True], verdict
    assert {(str(gpu.index), gpu.uuid, gpu.subject, gpu.product, gpu.vbios) for gpu in verdict.gpus} == {
        (row["index"], row["uuid"], Subject.gpu(row["pci.bus_id"]), row["name"], row["vbios_version"]) for row in listed
    }


def test_the_labels_agree_with_nvidia_smi(listed, watching):
    labels = {name.removeprefix("nvidia.com/"): value for name, value in watching.client.labels().items()}
    capability = f"{labels['gpu.compute.major']}.{labels['gpu.compute.minor']}"
    assert (labels.get("gpu.memory", "[N/A]"), labels["cuda.driver-version.full"], capability) in [
        (row["memory.total"], row["driver_version"], row["compute_cap"]) for row in listed
    ]


def test_maintenance_closes_the_devices(watching):
    def holders():
        paths = [f"/proc/{pid}/fd" for pid in watching.children()]
        return "/dev/nvidia" in subprocess.run(["ls", "-l", "/", *paths], capture_output=True, text=True).stdout

    assert holders()
    assert watching.cli("maintenance", "--for", "1h").returncode == 0
    until(lambda: not holders(), "the agent to let go")

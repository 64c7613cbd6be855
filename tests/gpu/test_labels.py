import json
import uuid

import pytest
from agents import nodevet
from gpu.standin import GEFORCE, LOST, NOT_LOADED

from nodevet.checks.gpu.fabric import imex_domain

CLUSTER = uuid.UUID("7b00ff6d-c0aa-45e1-9e07-e1e14be99c00")  # with a NUL, and not UTF-8
DOMAIN = "60ad7226-0130-54d0-b762-2a5385a3a26f"  # NVIDIA's own test value for 10.130.3.24
FABRIC = {"gpu.clique": f"{CLUSTER}.0", "gpu.clusteruuid": str(CLUSTER), "gpu.cliqueid": "0"}
H100S = {
    "gpu.product": "NVIDIA-H100-80GB-HBM3",
    "gpu.count": "8",
    "gpu.memory": "81559",
    "gpu.family": "hopper",
    "gpu.compute.major": "9",
    "gpu.compute.minor": "0",
    "mig.capable": "true",
    "cuda.driver-version.full": "580.65.06",
    "cuda.driver-version.major": "580",
    "cuda.driver-version.minor": "65",
    "cuda.driver-version.revision": "06",
    "cuda.driver.major": "580",
    "cuda.driver.minor": "65",
    "cuda.driver.rev": "06",
    "cuda.runtime-version.full": "13.0",
    "cuda.runtime-version.major": "13",
    "cuda.runtime-version.minor": "0",
    "cuda.runtime.major": "13",
    "cuda.runtime.minor": "0",
}
SLICE = {"uuid": "MIG-a", "name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "attributes": (16, 1, 1, 0, 1, 0, 1, 1, 9984)}


def labels(rig):
    rig.poll()
    return {name.removeprefix("nvidia.com/"): value for name, value in rig.check.labels().items()}


@pytest.fixture
def nodes_file(rig, nvml, tmp_path):
    nvml.set_all(cluster=CLUSTER.bytes)
    rig.host.driver_root = tmp_path / "driver"
    (folder := rig.host.driver_root / "etc/nvidia-imex").mkdir(parents=True)
    return folder / "nodes_config.cfg"


def test_the_command_needs_no_agent(nvml, agent, machine):
    done = nodevet("labels", "--json", "--config", agent.write(), "--root", machine.root)
    assert json.loads(done.stdout) == {f"nvidia.com/{name}": value for name, value in H100S.items()}


def test_values_are_valid_whatever_the_name(rig, nvml):
    nvml.gpus = [nvml.new_gpu(0, GEFORCE)]
    nvml.set(0, name=f"(Odd)  Card™ {'x' * 53} y")
    found = labels(rig)
    assert found["gpu.product"] == f"Odd-Card-{'x' * 53}"
    assert (found["gpu.family"], found["mig.capable"]) == ("ada-lovelace", "false")


@pytest.mark.parametrize("version", [2, 3])
def test_a_missing_nodes_file_only_omits_its_label(rig, nvml, nodes_file, version):
    nvml.driver(fabric_version=version)
    assert labels(rig) == H100S | FABRIC
    nodes_file.write_text("\ufeff10.130.3.24\n")
    assert labels(rig) == H100S | FABRIC | {"gpu.imex-domain": f"{DOMAIN}.0"}
    nodes_file.write_text("10.130.3.24, 10.130.3.25\n")
    assert labels(rig) == H100S | FABRIC
    assert rig.poll() == ["warn node imex-nodes"]


def test_the_domain_depends_on_the_nodes_alone():
    plain = imex_domain("10.0.0.10\n10.0.0.9\nnode-a.example.org")
    assert plain == str(uuid.uuid5(uuid.UUID(int=0), "10.0.0.10\n10.0.0.9\nnode-a.example.org"))
    assert imex_domain("# rack 4\r\nnode-a.example.org\r\n\r\n 10.0.0.9 # top\r\n10.0.0.10\t\r\n") == plain
    assert imex_domain("# none yet\n") == ""


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({"clique": 7}, "fail node fabric-split"),
        ({"cluster": uuid.uuid4().bytes}, "fail node fabric-split"),
        ({"cluster": bytes(16)}, "fail node fabric-split"),
        ({"fabric_state": 0}, "fail node fabric-split"),
        ({"fabric_state": 2}, "fail gpu:0000:5d:00 fabric-not-ready"),
    ],
    ids=["clique", "cluster", "no cluster", "no fabric", "joining"],
)
def test_disagreement_is_a_fault_and_takes_the_fabric_labels_away(rig, nvml, nodes_file, change, finding):
    assert labels(rig) == H100S | FABRIC
    nvml.set(3, **change)
    assert labels(rig) == H100S
    assert rig.poll() == [finding]


def test_labels_stay_while_gpus_are_lost_and_go_when_they_are_forgotten(rig, nvml, nodes_file):
    before = labels(rig)
    nvml.set(3, error=LOST)
    rig.restart()
    assert labels(rig) == before
    nvml.driver(error=NOT_LOADED)
    assert labels(rig) == before
    rig.check.notes.seen.clear()
    assert labels(rig) == {}


def test_the_mig_strategies(rig, nvml):
    nvml.set_all(mig=1, slices=[SLICE] * 7)
    assert labels(rig) == H100S
    rig.restart(mig_strategy="single")
    expected = {"gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb", "gpu.count": "56", "gpu.memory": "9984"}
    assert labels(rig).items() >= {**expected, "gpu.multiprocessors": "16", "mig.strategy": "single"}.items()
    nvml.set(0, slices=[{"uuid": "MIG-b", "attributes": (60, 3, 3, 0, 3, 0, 3, 3, 40448)}])
    assert labels(rig).items() >= {"gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-INVALID", "gpu.count": "0"}.items()
    rig.restart(mig_strategy="mixed")
    assert labels(rig).items() >= {**H100S, "mig-1g.10gb.count": "49", "mig-3g.40gb.slices.gi": "3"}.items()

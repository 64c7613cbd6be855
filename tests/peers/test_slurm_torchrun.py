"""One guard for a real torchrun job on three nodes of a real Slurm."""

import time
from pathlib import Path

import pytest
from agents import NODEVET, until
from peers.slurm import PEERS, new_cluster

TORCHRUN = PEERS / "nvrx/venv/bin/torchrun"


class Training:
    def __init__(self, cluster):
        self.cluster = cluster

    def start(self, options, *conf):
        cluster = self.cluster
        cluster.start(4, *conf)
        cluster.settle()
        meet = (
            "--nnodes=3 --node-rank=$SLURM_NODEID --master-addr=127.0.0.1 --master-port=2950${SLURM_RESTART_COUNT:-0}"
        )
        launch = f"exec {TORCHRUN} {meet} {Path(__file__).with_name('train.py')}"
        guard = f"{NODEVET[0]} run --endpoint {cluster.folder}/%n/agent.sock --grace 2s {options}"
        script = f"export GLOO_SOCKET_IFNAME=lo; exec {guard} -- srun sh -c '{launch}'"
        self.job = cluster.submit(script, "-N3")
        until(lambda: len(cluster.lines("training")) == 3 or self.said, "three ranks to train", 150)
        assert not self.said, "\n".join(cluster.lines(f"slurm-{self.job}.out"))

    @property
    def said(self):
        return "\n".join(line for line in self.cluster.lines(f"slurm-{self.job}.out") if line.startswith("nodevet:"))

    def ends(self, state):
        until(lambda: self.cluster.jobs()[self.job] in ("COMPLETED", "FAILED"), "the job to end", 200)
        assert self.cluster.jobs()[self.job] == state, self.said

    def finishes_on(self, *nodes):
        self.ends("COMPLETED")
        assert sorted(self.cluster.lines("training")[3:]) == list(nodes), self.said
        assert self.cluster.jobs("RestartCnt")[self.job] == "1"


@pytest.fixture
def training():
    if not TORCHRUN.exists():
        pytest.skip("PyTorch is not installed; run tests/peers/install")
    with new_cluster(4) as cluster:
        yield Training(cluster)


def test_a_fault_on_the_last_node(training):
    training.start("--kill-on-fault")
    training.cluster.nodes[2].probe.fail("GPU 3 fell off the bus")
    training.finishes_on("n1", "n2", "n4")
    assert "the job was ended; n3 is at fault: probe: GPU 3 fell off the bus" in training.said


def test_a_hang_on_the_middle_node(training):
    training.start("--stall-after 12s")
    (training.cluster.folder / "n2/hang").touch()
    training.finishes_on("n1", "n3", "n4")
    assert "no progress for 12s; rank 1 on n2 " in training.said and "n2 is a suspect" in training.said
    assert training.cluster.nodes[1].flags == {"idle"}


def test_a_node_that_dies(training):
    training.start("--silent-after 12s")
    cluster = training.cluster
    cluster.cut_power(cluster.nodes[1])
    until(lambda: "n2 is a suspect: it does not answer" in training.said, "the guard to give up n2", 90)
    until(lambda: cluster.jobs("RestartCnt")[training.job] == "1", "our Epilog to requeue the job", 60)
    # Slurm restarts the job as soon as n2 is down, and slurmd kills one that starts in the second of its last end.
    ended = int(time.time())
    until(lambda: int(time.time()) > ended, "Slurm's next second")
    cluster.nodes[1].update("state=down", "reason=Not responding")  # as Slurm does after five minutes
    training.finishes_on("n1", "n3", "n4")


def test_a_bug_on_one_rank(training):
    training.start("--kill-on-fault --stall-after 1m")
    cluster = training.cluster
    drains = [node.events("slurm-drained") for node in cluster.nodes]
    (cluster.folder / "n2/bug").touch()
    training.ends("FAILED")
    assert training.said == "nodevet: the job failed with status 1; no node is at fault"
    assert "Connection" in "".join(cluster.lines(f"slurm-{training.job}.out"))  # the other ranks died of it
    assert cluster.jobs("RestartCnt")[training.job] == "0"
    cluster.catch_up(*cluster.nodes)
    assert [node.events("slurm-drained") for node in cluster.nodes] == drains

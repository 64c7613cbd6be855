"""A real Slurm places jobs by the tree that the hub's cliques give."""

import os

from agents import nodevet, until
from hubs import fault
from peers.slurm import new_cluster

from nodevet.api.fleet import CLIQUE


def test_slurm_loads_the_tree_and_keeps_a_job_within_a_clique(lite_hub):
    hub = lite_hub.start()
    cliques = {"n1": "a.1", "n2": "b.1", "n3": "b.1", "elsewhere": "c.1"}
    out, *_ = [hub.node(name, labels={CLIQUE: clique}) for name, clique in cliques.items()]
    out.labels = {}
    out.tell(fault())
    written = nodevet("slurm", "topology", "--node", "n[1-4]", "--endpoint", hub.socket)
    (file := hub.folder / "topology.conf").write_text(written.stdout)

    with new_cluster(4) as cluster:
        cluster.boot(4, "TopologyPlugin=topology/tree", hooks=False, files=[file])
        rows = [
            dict(word.split("=") for word in line.split())
            for line in cluster.run("scontrol", "show", "topology").splitlines()
        ]
        assert {row["SwitchName"]: row["Nodes"] for row in rows} == {
            "nvl1": "n1",
            "nvl2": "n[2-3]",
            "rest": "n4",
            "root": "n[1-4]",
        }
        assert sorted(cluster.run("srun", "-N2", "--switches=1", "hostname").split()) == ["n2", "n3"]
        assert len(cluster.run("srun", "-N4", "hostname").split()) == 4


def test_slurm_takes_the_blocks_beside_a_partial_rack_and_keeps_a_full_racks_job_in_one(lite_hub):
    hub = lite_hub.start()
    for name, clique in {"n1": "a.1", "n2": "b.1", "n3": "b.1", "n4": "c.1", "n5": "c.1"}.items():
        hub.node(name, labels={CLIQUE: clique})
    written = nodevet("slurm", "topology", "block", "--release=24.11", "--endpoint", hub.socket)
    assert "1 of 2 nodes, so in no block: n1" in written.stderr
    (file := hub.folder / "topology.conf").write_text(written.stdout)

    with new_cluster(5, "24.11") as cluster:
        cluster.boot(5, "TopologyPlugin=topology/block", hooks=False, files=[file])
        cluster.run("scontrol", "update", "nodename=n2", "state=drain", "reason=test")
        assert sorted(cluster.run("srun", "-N2", "hostname").split()) == ["n4", "n5"]
        assert len(cluster.run("srun", "-N3", "hostname").split()) == 3
        # No two free nodes are in one block now, so the job waits and does not span two.
        cluster.run("scontrol", "update", "nodename=n4", "state=drain", "reason=test")
        assert cluster.attempt("srun", "-N2", "--immediate=1", "true").returncode
        cluster.run("scontrol", "create", "PartitionName=partial", "Nodes=n1")
        assert cluster.run("srun", "-p", "partial", "hostname").split() == ["n1"]


def test_the_root_epilog_says_whose_job_it_was():
    with new_cluster() as cluster:
        (node,) = cluster.start(1)
        user = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
        assert cluster.attempt(*user, "srun", "-D", os.sep, "sh", "-c", "exit 3").returncode == 3
        (event,) = until(lambda: node.events("job"), "the epilog")
        assert (event.by, event.user) == ("uid 0", "uid 65534")

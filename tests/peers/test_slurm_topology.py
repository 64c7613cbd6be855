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


def test_the_root_epilog_says_whose_job_it_was():
    with new_cluster() as cluster:
        (node,) = cluster.start(1)
        user = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
        assert cluster.attempt(*user, "srun", "-D", os.sep, "sh", "-c", "exit 3").returncode == 3
        (event,) = until(lambda: node.events("job"), "the epilog")
        assert (event.by, event.user) == ("uid 0", "uid 65534")

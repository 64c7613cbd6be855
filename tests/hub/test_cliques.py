import json

import pytest
from agents import nodevet
from hubs import fault

from nodevet.api.fleet import CLIQUE, DRIVER, GPU_COUNT
from nodevet.api.insights import Clique, Cliques
from nodevet.errors import BadInput
from nodevet.schedulers.slurm import topology


def join(hub, name, clique, driver="580.65", gpus="4"):
    return hub.node(name, labels={CLIQUE: clique, DRIVER: driver, GPU_COUNT: gpus})


def test_a_clique_shows_what_is_usable_and_who_differs(hub):
    hub.start()
    out, moved = join(hub, "n1", "a.1"), join(hub, "n2", "a.1")
    join(hub, "n3", "a.1", driver="570.86", gpus="3")
    join(hub, "n4", "a.1")
    join(hub, "n5", "b.1")
    join(hub, "n6", "b.1", driver="570.86")
    hub.node("login")
    out.labels = moved.labels = {DRIVER: "580.65", GPU_COUNT: "4"}
    out.tell(fault())
    moved.tell()
    hub.stop()
    hub.start()

    assert hub.cli("cliques").stdout.splitlines() == [
        "2 of 3  n[1,3-4] (a.1)",
        "2 of 2  n[5-6] (b.1)",
        "n3 differs: driver 570.86, but 2 peers have 580.65; GPU count 3, but 2 peers have 4",
        "n5 differs: driver 580.65, but 1 peer has 570.86",
        "n6 differs: driver 570.86, but 1 peer has 580.65",
        "In no clique: login,n2",
    ]
    assert nodevet("slurm", "topology", "block", "--endpoint", hub.socket).stdout.splitlines()[1:] == [
        "# clique a.1",
        "BlockName=nvl1 Nodes=n[1,3-4]",
        "# clique b.1",
        "BlockName=nvl2 Nodes=n[5-6]",
        "BlockSizes=2",
        "# in no clique, so in no block: n2,login",
    ]
    hub.command("forget", hosts="n1")
    assert json.loads(hub.cli("cliques", "--json").stdout)["cliques"][0]["hosts"] == "n[3-4]"


def test_the_topology_holds_only_what_slurm_can_read():
    cliques = Cliques(cliques=(Clique(name="a\nInclude /x\\", hosts="n[1-2]-ib,n[8-10]", members=5, usable=5),))
    assert topology.write(cliques).splitlines()[1:] == [
        "# clique a?Include??x?",
        "SwitchName=nvl1 Nodes=n[8-10],n1-ib,n2-ib",
        "SwitchName=root Switches=nvl1",
    ]
    with pytest.raises(BadInput, match="none of the nodes is in an NVLink clique"):
        topology.write(cliques, only=["login"])
    with pytest.raises(BadInput, match="cannot be the name"):
        topology.write(cliques, only=["n8", "a#b"])

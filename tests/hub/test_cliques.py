import json
import re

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
    written = nodevet("slurm", "topology", "block", "--release=25.05", "--endpoint", hub.socket)
    assert written.stdout.splitlines()[1:] == [
        "# clique a.1",
        "BlockName=nvl1 Nodes=n[1,3-4]",
        "# clique b.1",
        "BlockName=nvl2 Nodes=n[5-6]",
        "BlockSizes=3",
        "# in no clique, so in no block: n2,login",
    ]
    hub.command("forget", hosts="n1")
    assert json.loads(hub.cli("cliques", "--json").stdout)["cliques"][0]["hosts"] == "n[3-4]"


def test_the_topology_holds_only_what_slurm_can_read():
    cliques = Cliques(cliques=(Clique(name="a\nInclude /x\\", hosts="n[1-2]-ib,n[8-10]", members=5, usable=5),))
    assert topology.write_tree(cliques).text.splitlines()[1:] == [
        "# clique a?Include??x?",
        "SwitchName=nvl1 Nodes=n[8-10],n1-ib,n2-ib",
        "SwitchName=root Switches=nvl1",
    ]
    with pytest.raises(BadInput, match="none of the nodes is in an NVLink clique"):
        topology.write_tree(cliques, only=["login"])
    with pytest.raises(BadInput, match="cannot be the name"):
        topology.write_tree(cliques, only=["n8", "a#b"])


def racks(*sizes):
    hosts = [f"r{rack}n[1-{size}]" for rack, size in enumerate(sizes, 1)]
    return Cliques(cliques=tuple(Clique(name=each[:2], hosts=each, members=0, usable=0) for each in hosts))


@pytest.mark.parametrize(
    ("sizes", "release", "blocks", "last"),
    [
        ((5, 18, 18), None, "23", "BlockSizes=18"),
        ((18, 5, 5), "24.05", "1", "BlockSizes=18"),
        ((18, 17), "24.11.5", "1", "BlockSizes=18"),
        ((18, 18, 18, 36), "24.11", "1234", "BlockSizes=18"),
        ((1, 1, 1, 2), "24.11", "4", "BlockSizes=2"),
        ((5, 18, 18), "25.05", "123", "BlockSizes=18"),
        ((5, 18, 18, 19), "23.11", "23", "BlockLevels=0"),
    ],
)
def test_a_partial_rack_shrinks_no_block_and_is_one_only_where_slurm_takes_it(sizes, release, blocks, last):
    text, warnings = topology.write_blocks(racks(*sizes), release=release and topology.parse_release(release))
    assert "".join(re.findall(r"^BlockName=nvl(\d)", text, re.MULTILINE)) == blocks
    assert (text.splitlines()[-1], len(warnings)) == (last, len(sizes) - len(blocks))


def test_the_size_can_be_given():
    assert not topology.write_blocks(racks(18, 17), size=16).warnings
    with pytest.raises(BadInput, match="no clique has 20 nodes; the largest has 18"):
        topology.write_blocks(racks(18, 17), size=20)
    with pytest.raises(BadInput, match="not a release"):
        topology.parse_release("latest")

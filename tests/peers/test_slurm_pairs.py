"""`test --all-nodes` and `run --preflight` on a real Slurm, with gloo over links whose rate the kernel limits.

Each node's Python runs in a network namespace of its own, with a cable to each of the others.
"""

import json
from itertools import combinations, permutations

import pytest
from agents import NODEVET, toml, until
from peers.slurm import PEERS, new_cluster

PYTHON = PEERS / "nvrx/venv/bin/python"
NODES = ("n1", "n2", "n3", "n4")
FAST, SLOW = "200mbit", "20mbit"
# `prelude` goes before the source of the probe for pairs, which is the third argument.
WRAPPER = """#!/bin/sh
case $3 in *nodevet-pair*) set -- "$1" "$2" "$(cat {folder}/$SLURMD_NODENAME/prelude)
$3" ;; esac
exec nsenter --net=/run/netns/$SLURMD_NODENAME unshare --mount \\
    sh -c 'mount --bind {folder}/hosts /etc/hosts && exec {python} "$@"' sh "$@"
"""
FLIPS_A_BIT = """
import torch, torch.distributed as dist
def all_reduce(values, real=dist.all_reduce):
    real(values)
    values.view(torch.int32)[77] ^= 1
dist.all_reduce = all_reduce
"""


class Site:
    def __init__(self, cluster):
        self.cluster, self.folder = cluster, cluster.folder
        self.config = f"--config {self.folder}/%n/pairs.toml"
        addresses = {node: f"10.9.0.{node[1]}" for node in NODES}
        (self.folder / "hosts").write_text(
            "127.0.0.1 localhost\n" + "".join(f"{address} {node}\n" for node, address in addresses.items())
        )
        (self.folder / "python").write_text(WRAPPER.format(folder=self.folder, python=PYTHON))
        (self.folder / "python").chmod(0o755)
        self._shell(
            *(f"ip netns add {node}; ip -n {node} link set lo up" for node in NODES),
            *(f"ip link add to-{b} netns {a} type veth peer name to-{a} netns {b}" for a, b in combinations(NODES, 2)),
            *(
                f"ip -n {a} address add {addresses[a]} peer {addresses[b]} dev to-{b}; ip -n {a} link set to-{b} up"
                for a, b in permutations(NODES, 2)
            ),
        )

    def _shell(self, *lines):
        self.cluster.run_beside_jobs("sh", "-ec", "\n".join(("PATH=$PATH:/usr/sbin", *lines)))

    def reset(self):
        self.limit(combinations(NODES, 2), FAST)
        for node in NODES:
            (self.folder / node / "prelude").write_text("")
            self.configure(node, pytorch={"kind": "pytorch", "python": self.folder / "python"})

    def configure(self, node, **checks):
        agent = {"default_checks": False, "root": self.folder / node / "root", "state_dir": self.folder / node / "none"}
        tables = {"agent": agent, **{f"checks.{name}": options for name, options in checks.items()}}
        (self.folder / node / "pairs.toml").write_text(toml(tables))

    def limit(self, cables, rate):
        ends = [end for cable in cables for end in (cable, cable[::-1])]
        self._shell(*(f"tc -n {a} qdisc replace dev to-{b} root tbf rate {rate} burst 128k limit 4m" for a, b in ends))

    def run(self, command, *sbatch):
        """The job's output and exit status."""
        job = self.cluster.submit(f'{NODEVET[0]} {command}; echo "status $?"', *sbatch)
        until(lambda: self.cluster.jobs()[job] in ("COMPLETED", "FAILED"), "the job to end", 280)
        *lines, last = self.cluster.lines(f"slurm-{job}.out")
        assert "Traceback" not in "".join(lines)
        return "\n".join(lines), int(last.removeprefix("status "))

    def test(self, nodes="n[1-3]"):
        output, status = self.run(f"test --all-nodes --json {self.config}", f"--nodelist={nodes}")
        assert output.startswith("{"), output
        return json.loads(output), status


@pytest.fixture(scope="module")
def shared_site():
    if not PYTHON.exists():
        pytest.skip("PyTorch is not installed; run tests/peers/install")
    with new_cluster(4) as cluster:
        switches = "SwitchName=s1 Nodes=n[1-3]\nSwitchName=s2 Nodes=n4\nSwitchName=top Switches=s[1-2]\n"
        (topology := cluster.folder / "topology.conf").write_text(switches)
        cluster.boot(4, "TopologyPlugin=topology/tree", hooks=False, files=[topology])
        yield Site(cluster)


@pytest.fixture
def site(shared_site):
    shared_site.reset()
    return shared_site


pytestmark = pytest.mark.timeout(300)


def test_a_preflight_moves_the_job_off_a_slow_node_and_passes_the_others(site):
    site.limit([("n2", other) for other in ("n1", "n3", "n4")], SLOW)
    output, status = site.run(f"run --preflight --requeue {site.config} -- srun printenv SLURMD_NODENAME", "-N3")
    assert "the job was not started: the preflight failed: n2 is at fault: pytorch: pair_all_reduce is " in output
    assert "with each of n[1,3], which pass with others" in output and output.count("preflight") == 1, output
    assert (status, sorted(output.splitlines()[-3:])) == (0, ["n1", "n3", "n4"])


def test_one_wrong_bit_names_its_node(site):
    (site.folder / "n3/prelude").write_text(FLIPS_A_BIT)
    report, status = site.test()
    assert (status, [(each["node"], each["code"]) for each in report["problems"]]) == (1, [("n3", "wrong-answer")])
    assert "value 77 of the sum is " in report["problems"][0]["message"]
    assert {each["node"] for each in report["passed"]} == {"n1", "n2"}


def test_healthy_nodes_pass_beside_one_whose_pytorch_is_broken(site):
    (site.folder / "n4/prelude").write_text("import sys; sys.modules['torch'] = None")
    report, status = site.test("n[1-4]")
    assert (status, report["problems"]) == (3, [])
    assert [(each["node"], each["comparison"]) for each in report["measurements"]] == [(n, "ok") for n in NODES[:3]]
    [broken] = (each for each in report["untested"] if each["outcome"] == "unknown")
    assert broken["node"] == "n4" and "cannot import torch" in broken["reason"]
    assert any("on all 3 nodes at once, the all-reduce ran at " in note for note in report["notes"])
    assert "nodevet-pair" not in site.cluster.run_beside_jobs("sh", "-c", "cat /proc/[0-9]*/cmdline 2>/dev/null; :")


def test_a_script_that_is_slow_on_one_node_needs_no_pytorch(site):
    for node, value in zip(NODES, (100, 101, 70, 99), strict=True):
        finding = {"outcome": "pass", "measurements": [{"name": "speed", "value": value, "better": "higher"}]}
        site.configure(
            node, bench={"kind": "script", "command": ["/bin/echo", json.dumps(finding)], "groups": ["deep"]}
        )
    output, status = site.run(f"test --all-nodes {site.config}", "--nodelist=n[1-3]")
    assert status == 1 and output.endswith("the tests found a fault on n3"), output
    assert "speed is 70, expected 100 like its peers" in output and "in pairs: " in output


def test_slurms_leaves_are_read(site):
    from nodevet.schedulers.slurm.leaves import parse_leaves

    leaves = parse_leaves(site.cluster.run("scontrol", "show", "topology"), ["n2", "n3", "n4"])
    assert leaves == {"n2": "s1", "n3": "s1", "n4": "s2"}

"""The test of an allocation, with each node's real tester in this process, and on simulated pairs."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from agents import NODEVET, nodevet, toml, until
from checks.parts import ib_port, script
from machine import Machine
from simulated_pairs import Fabric

from nodevet.agent import once
from nodevet.checks.pytorch.pair_process import EndResult
from nodevet.errors import BadInput
from nodevet.jobs.nodes.job_gate import WholeJobGate
from nodevet.jobs.nodes.messages import Answer
from nodevet.jobs.testing import orders, planning
from nodevet.jobs.testing.node_tester import NodeTester
from nodevet.jobs.testing.orders import OrderReply, PairLink
from nodevet.jobs.testing.preflight import preflight_all
from nodevet.jobs.testing.whole import AllocationTest
from nodevet.model import ActiveTestReport
from nodevet.policy.pairing import count_healthy_rounds
from nodevet.policy.pairing_trials import PairOutcome
from nodevet.schedulers.slurm.leaves import parse_leaves

GPUS = PairLink(
    check="pytorch",
    subject="node",
    name="pair_all_reduce",
    unit="GB/s",
    model="H100",
    setup="",
    tolerance=0.1,
    round_seconds=planning.GPU_ROUND,
)
HEADER = " #bytes  #iterations  BW peak[Gb/sec]  BW average[Gb/sec]  MsgRate[Mpps]"


class LocalNodes:
    """Three nodes, each with a folder, a configuration and a tester."""

    names = ["n1", "n2", "n3"]

    def __init__(self, folder):
        self.folder = folder
        self.machines = {name: Machine(folder / name) for name in self.names}
        self.testers = {name: NodeTester(name, str(folder / f"{name}.toml")) for name in self.names}

    def configure(self, node, agent=(), **checks):
        options = {"default_checks": False, "root": self.machines[node].root, **dict(agent)}
        tables = {"agent": options, **{f"checks.{name}": table for name, table in checks.items()}}
        (self.folder / f"{node}.toml").write_text(toml(tables))

    def measure(self, *runs, **options):
        """Gives each node a script that measures these values, one list of subjects' values a run."""
        for node, own in zip(self.names, runs, strict=True):
            lines = [
                json.dumps(
                    [
                        {
                            "outcome": "pass",
                            "subject": f"npu:{at}",
                            "measurements": [{"name": "speed", "value": value, "better": "higher"}],
                        }
                        for at, value in enumerate(run)
                    ]
                )
                for run in own
            ]
            (answers := self.folder / f"{node}.answers").write_text("\n".join(lines) + "\n")
            script(self.folder / f"{node}.sh", f"head -n 1 {answers}; sed -i 1d {answers}")
            self.configure(
                node, bench={"kind": "script", "command": [self.folder / f"{node}.sh"], "groups": ["deep"], **options}
            )

    def ask(self, question):
        with ThreadPoolExecutor() as pool:
            replies = pool.map(lambda tester: Answer(reply=tester.answer(question.order)), self.testers.values())
            return dict(zip(self.names, replies, strict=True))

    def silent(self):
        return []


@pytest.fixture
def nodes(tmp_path):
    made = LocalNodes(tmp_path)
    yield made
    for tester in made.testers.values():
        tester.close()


def named(report):
    return [(each.node, each.subject, each.value, each.expected) for each in report.outliers]


def test_a_node_that_is_slow_twice_is_named_and_only_it_runs_again(nodes):
    nodes.measure([[100]], [[60], [61]], [[102]])
    report = AllocationTest(nodes, {}).run()
    assert named(report) == [("n2", "npu:0", 61, 100)]
    assert [(each.node, each.outcome, each.code) for each in report.problems] == [("n2", "fail", "outlier")]
    assert {each.node for each in report.passed} == {"n1", "n3"}
    assert {(each.node, each.check) for each in report.untested} == {(node, "pairs") for node in nodes.names}


def test_a_node_that_is_slow_once_passes(nodes):
    nodes.measure([[100]], [[60], [99]], [[102]])
    report = AllocationTest(nodes, {}).run()
    assert not report.found_fault and not report.find_doubt() and len(report.passed) == 3


def test_a_suspect_whose_second_run_gives_no_number_is_no_pass(nodes):
    nodes.measure([[100]], [[60], []], [[102]])
    report = AllocationTest(nodes, {}).run()
    assert not report.found_fault and "could not be confirmed" in report.find_doubt().reason


def test_what_a_node_has_confirmed_against_its_siblings_stands(nodes):
    nodes.measure([[100, 100, 100]], [[100, 100, 50]] * 2, [[100, 100, 100]])
    report = AllocationTest(nodes, {}).run()
    assert named(report) == [("n2", "npu:2", 50, 100)] and len(report.problems) == 1
    assert [each.comparison for each in report.measurements].count("outlier") == 1


def test_nodes_with_too_few_peers_are_named_though_their_devices_agree(nodes):
    nodes.measure([[100] * 3], [[50] * 3], [[]])
    assert AllocationTest(nodes, {}).run().notes[0].startswith("not compared with peers: bench on n[1-2], as fewer")


def test_the_sites_severity_counts(nodes):
    nodes.measure([[100]], [[60], [61]], [[102]], severity="warning")
    assert [each.outcome for each in AllocationTest(nodes, {}).run().problems] == ["warn"]


def test_a_test_that_one_node_lacks_is_a_mistake_before_any_node_begins(nodes):
    nodes.measure([[1]], [[1]], [[1]])
    nodes.configure("n3", bnech=deep_script("true"))
    with pytest.raises(BadInput, match="no check is named 'bench'"):
        AllocationTest(nodes, {}, ["bench"]).run()
    assert (nodes.folder / "n1.answers").read_text()


def test_a_suspect_repeats_a_burn_in_as_a_short_run_gives_other_numbers(nodes, monkeypatch):
    lengths, run = [], once.run_tests_once

    async def run_briefly(settings, names, *, brief, seconds):
        lengths.append(seconds)
        return await run(settings, names)

    monkeypatch.setattr(once, "run_tests_once", run_briefly)
    nodes.measure([[100]], [[60], [61]], [[102]])
    assert named(AllocationTest(nodes, {}).run(7200)) == [("n2", "npu:0", 61, 100)]
    assert lengths == [7200] * 4


def test_a_number_that_was_measured_in_another_way_clears_no_suspect(nodes):
    nodes.measure([[100]], [[60], [61]], [[102]])
    answers = nodes.folder / "n2.answers"
    answers.write_text(answers.read_text().replace('"value": 61', '"value": 61, "setup": "cold"'))
    report = AllocationTest(nodes, {}).run()
    assert "could not be confirmed" in report.find_doubt().reason
    assert {each.node for each in report.passed} == {"n1", "n3"}


def test_a_preflight_compares_what_a_sites_script_measures(nodes):
    nodes.measure([[100]], [[60], [61]], [[102]])
    obstacle = preflight_all(nodes, {}, gate := WholeJobGate(nodes))
    assert gate.accused == ["n2"] and "bench: npu:0: speed is 61, expected 100 like its peers" in obstacle.reason


def deep_script(line, **options):
    return {"kind": "script", "command": ["/bin/sh", "-c", line], "groups": ["deep"], **options}


def test_a_script_that_fails_on_one_node_stops_the_job(nodes):
    for node in nodes.names:
        nodes.configure(node, sums=deep_script(f"echo wrong sum; test {node} != n3", fail_after=1))
    obstacle = preflight_all(nodes, {}, gate := WholeJobGate(nodes))
    assert (obstacle.reason, gate.accused) == ("the preflight failed: n3 is at fault: sums: wrong sum", ["n3"])


def test_a_script_that_takes_too_long_is_ended_and_untested_and_starves_no_other(nodes, capsys, monkeypatch):
    monkeypatch.setattr(planning, "PREFLIGHT", 0)
    monkeypatch.setattr(planning, "LEAST_FOR_SCRIPTS", 8)
    pid, ran = nodes.folder / "pid", nodes.folder / "ran"
    nodes.configure("n1", long=deep_script(f"echo $$ >{pid}; exec sleep 600"), quick=deep_script(f"touch {ran}"))
    nodes.configure("n2")
    nodes.configure("n3")
    assert preflight_all(nodes, {}, WholeJobGate(nodes)) is None
    assert "long (it did not finish in the time that was left)" in capsys.readouterr().err
    assert ran.exists() and not os.path.exists(f"/proc/{pid.read_text().strip()}")


@pytest.mark.parametrize(("mode", "stops"), [("enforce", True), ("observe", False)])
def test_a_preflight_names_a_slow_port(nodes, capsys, mode, stops):
    for node in nodes.names:
        ib_port(nodes.machines[node], "mlx5_0")
        script(nodes.folder / f"{node}.sh", f"echo '{HEADER}'; echo ' 65536 5000 0.0 {300 if node == 'n3' else 390} 1'")
        nodes.configure(node, {"mode": mode}, rdma={"kind": "perftest", "program": nodes.folder / f"{node}.sh"})
    obstacle = preflight_all(nodes, {}, gate := WholeJobGate(nodes))
    said = obstacle.reason if obstacle else capsys.readouterr().err
    assert "rdma: pair_rdma_write of ib:mlx5_0/1 is 300 Gb/s, expected 390, with each of n[1-2]" in said
    assert (bool(obstacle), gate.accused) == (stops, ["n3"] * stops)


class SimulatedNodes:
    """Nodes with no tests of their own, whose pairs are a `Fabric`'s."""

    def __init__(self, fabric, broken=(), lost=(), whole=PairOutcome.MEASURED):
        self.fabric, self.names, self.whole = fabric, fabric.nodes, whole
        self.broken, self.lost = ([fabric.nodes[at] for at in each] for each in (broken, lost))

    def ask(self, question):
        order = msgspec.json.decode(question.order, type=orders.Order)
        replies = dict.fromkeys(self.names, OrderReply(report=ActiveTestReport(), links=(GPUS,)))
        for group in order.groups if isinstance(order, orders.Meet) else ():
            trial = self.fabric.run(group.nodes[:2])
            result = EndResult(trial.outcome if len(group.nodes) == 2 else self.whole, trial.speed)
            if {*self.broken, *self.lost} & set(group.nodes):
                result = EndResult(PairOutcome.UNCONNECTED)
            replies |= dict.fromkeys(group.nodes, OrderReply(result=result))
            replies |= dict.fromkeys(set(self.broken) & set(group.nodes), OrderReply(broke="out of memory"))
        gone = self.lost if isinstance(order, orders.Meet | orders.Prepare) else ()
        return {n: Answer(reply=msgspec.Raw(msgspec.json.encode(r))) for n, r in replies.items() if n not in gone}

    def silent(self):
        return self.lost


HUNG, WRONG, UNCONNECTED = PairOutcome.HUNG, PairOutcome.WRONG, PairOutcome.UNCONNECTED


@pytest.mark.parametrize(
    ("count", "faults", "options", "accused", "stops", "words"),
    [
        (8, {}, {}, [], False, ""),
        (8, {3: HUNG}, {}, [3], True, "n0003 is at fault: pytorch: pair_all_reduce hung with each of"),
        (8, {3: UNCONNECTED}, {}, [3], True, "could not connect with each of"),
        (
            16,
            {"up:s1": 0.5},
            {},
            [],
            True,
            "a shared fault: pytorch: pair_all_reduce is 50 GB/s, expected 100, through the switch s1",
        ),
        (8, {"up:s1": 0.5}, {}, [], True, "between the switches s0 and s1"),
        (3, {(0, 2): 0.1}, {}, [], True, "between n0000 and n0002, but not on other paths"),
        (2, {0: WRONG}, {}, [], True, "undecided: pair_all_reduce gave a wrong answer among n[0000-0001]; two nodes"),
        (3, {0: HUNG, 1: HUNG}, {}, [], True, "no pair was good"),
        (
            8,
            dict.fromkeys(range(8), UNCONNECTED),
            {},
            [],
            False,
            "could not test n[0000-0007]: pytorch (in pairs: no pair could connect",
        ),
        (3, {}, {"broken": [0]}, [], False, "could not test n0000: pytorch (in pairs: out of memory)"),
        (8, {5: 0.5}, {"broken": [4]}, [5], True, "n0005 is at fault"),
        (8, {}, {"lost": [2]}, [2], True, "n0002: it does not answer"),
        (6, {}, {"whole": WRONG}, [], False, ""),  # there is no time for it
    ],
)
def test_what_a_preflight_makes_of_the_pairs(capsys, count, faults, options, accused, stops, words):
    fabric = Fabric(count, faults, leaf_size=4)
    nodes = SimulatedNodes(fabric, **options)
    obstacle = preflight_all(nodes, fabric.leaves, gate := WholeJobGate(nodes))
    said = obstacle.reason if obstacle else capsys.readouterr().err
    assert (bool(obstacle), gate.accused) == (stops, [fabric.nodes[at] for at in accused]), said
    assert words in said if words else not said


def test_a_fault_of_the_whole_allocation_is_shared():
    report = AllocationTest(SimulatedNodes(Fabric(8), whole=HUNG), {}).run()
    [problem] = report.problems
    assert (problem.node, problem.shared, problem.code) == ("", True, "hung") and "all 8 nodes" in problem.message


def test_an_undecided_search_says_so_in_a_note():
    report = AllocationTest(SimulatedNodes(Fabric(2, {0: HUNG})), {}).run()
    assert report.found_fault and not report.passed and report.notes[0].startswith("undecided: ")


@pytest.mark.parametrize("count", [2, 3, 4, 7, 64, 65, 1024])
def test_a_preflight_of_eight_gpus_and_ports_is_planned_under_30_seconds(count):
    fabric = Fabric(count, leaf_size=16)
    work = planning.LinkWork(fabric.nodes, count_healthy_rounds(fabric.nodes, fabric.leaves))
    ports = [msgspec.structs.replace(GPUS, subject=f"ib:mlx5_{at}/1", round_seconds=2) for at in range(8)]
    everything = dict.fromkeys([*ports, GPUS], work)
    plan = planning.plan_pairs(everything, brief=True)
    assert plan.links[0] == GPUS and planning.OWN_TESTS + plan.seconds < 30
    assert len(planning.plan_pairs(everything, brief=False).links) == 9


def test_blocks_count_as_leaves():
    text = "BlockName=b1 BlockIndex=0 Nodes=n[1-2] BlockSize=2\nBlockName=b2 BlockIndex=1 Nodes=n[3-4\nnonsense"
    assert parse_leaves(text, ["n2", "n3"]) == {"n2": "b1"}


def outside_slurm(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM")} | variables


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "needs a Slurm allocation"),
        ({"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_STEP_NUM_TASKS": "2"}, "not under srun"),
    ],
)
def test_all_nodes_is_refused_where_it_cannot_work(variables, words):
    done = nodevet("test", "--all-nodes", env=outside_slurm(**variables))
    assert done.returncode == 2 and words in done.stderr and not done.stdout


def test_a_preflight_outside_slurm_tests_this_node(nodes):
    nodes.configure("n1", sums=deep_script("echo wrong sum; exit 1", fail_after=1))
    options = "--preflight", "--config", nodes.folder / "n1.toml", "--endpoint", nodes.folder / "none.sock"
    done = nodevet("run", *options, "--", "sh", "-c", "exit 7", env=outside_slurm())
    assert done.returncode == 75 and "is at fault: sums: wrong sum" in done.stderr


def test_a_preflight_that_is_ended_leaves_no_script_behind(nodes):
    pid = nodes.folder / "pid"
    nodes.configure("n1", long=deep_script(f"echo $$ >{pid}; exec sleep 600"))
    options = "--preflight", "--config", nodes.folder / "n1.toml", "--endpoint", nodes.folder / "none.sock"
    with subprocess.Popen([*NODEVET, "run", *options, "--", "true"], env=outside_slurm()) as guard:
        until(lambda: pid.exists() and pid.read_text(), "the script to begin")
        guard.terminate()
    assert guard.returncode == 130 and not os.path.exists(f"/proc/{pid.read_text().strip()}")

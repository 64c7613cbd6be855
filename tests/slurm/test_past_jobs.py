"""`blame --job` with real agents and a real hub, and scripts in the place of Slurm's commands."""

import json
import os
import signal
import time
from datetime import UTC, datetime

import pytest
from agents import nodevet, toml, until
from hubs import Hub

from nodevet.jobs.past.question import AnswerSource, NodeAnswer, blame_faults
from nodevet.model import AGENT, Culprit, Scope, Spell
from nodevet.schedulers.slurm.past.node_states import add_node_states
from nodevet.schedulers.slurm.past.runs import PastRun, merge_runs, parse_rows
from nodevet.schedulers.slurm.state import SlurmNode

BUG = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\nKeyError: lr\n'
FORGOTTEN = "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1"


class Records:
    """Slurm 23.02 with a database, after the controller has forgotten the job."""

    def __init__(self, folder):
        self.folder, self.config = folder, folder / "slurm.toml"
        self.config.write_text(toml({"slurm": {"bin_dir": folder, "conf": self.config}}))
        self.script("scontrol", "exit 1")
        self.script("squeue", FORGOTTEN)
        self.script("sinfo", f"cat {folder}/nodes")
        self.script(
            "sacct", f'case "$*" in -V) echo slurm 23.02.7 ;; *WorkDir) echo {folder} ;; *) cat {folder}/rows; esac'
        )
        self.nodes()
        self.runs()

    def script(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)

    def nodes(self, *rows):
        (self.folder / "nodes").write_text(
            "".join(f"{name}|{state}||||{since}|{why}\n" for name, state, since, why in rows)
        )

    def runs(self, *rows):
        (self.folder / "rows").write_text("".join(f"{row}\n" for row in rows))

    def ran(self, start, end, nodes="n[1-2]", state="FAILED", failed=""):
        self.runs(f"7|7|{state}|1:0|{start}|{end}|{os.geteuid()}|{nodes}|{failed}")

    def cli(self, *options):
        return nodevet("blame", "--job", 7, "--config", self.config, *options)

    def blame(self, *options):
        done = self.cli("--json", *options)
        answer = json.loads(done.stdout)
        assert (done.returncode, done.stderr) == (75 if answer["culprit"] in ("node", "shared") else 0, "")
        return answer["culprit"], answer["nodes"], answer["suspects"]


@pytest.fixture
def records(tmp_path):
    return Records(tmp_path)


@pytest.fixture
def hub(new_agent):
    hub = Hub(new_agent().folder).start()
    yield hub
    hub.close()


@pytest.fixture
def two(new_agent, hub, tmp_path):
    """The agents of n1 and n2."""
    agents = [hub.enrol(new_agent(), name) for name in ("n1", "n2")]
    for agent in agents:
        agent.probe = agent.switch(every="0.1s")
        (tmp_path / agent.options["node"]).symlink_to(agent.start().folder)
    hub.shows(n1="healthy", n2="healthy")
    return agents


def now():
    return int(time.time())


def test_every_way_to_the_nodes_gives_the_same_answer(records, two, hub, tmp_path):
    each = "--endpoint", tmp_path / "%n/agent.sock"
    start = now()
    until(lambda: now() > start + 1)
    records.ran(start, start + 1)
    assert records.blame(*each) == records.blame("--endpoint", hub.socket) == ("job", [], [])
    assert records.blame("--endpoint", two[0].socket) == ("unknown", [], [])  # n2 could not be asked

    two[1].probe.fail("\x1b[2JGPU 3 fell off the bus")
    hub.shows(n2="unhealthy")
    two[1].probe.mend()
    hub.shows(n2="healthy")
    records.ran(start, now())
    for way in each, ("--endpoint", hub.socket), ("--endpoint", two[1].socket):
        assert records.blame(*way) == ("node", ["n2"], [])
    first, *_ = records.cli(*each).stdout.splitlines()
    assert first.startswith("job 7 failed with status 1; n2 is at fault: probe: GPU 3 fell off the bus (")


def test_a_node_that_does_not_answer_is_a_suspect_whatever_the_output_says(records, two, tmp_path):
    start = now()
    (tmp_path / "slurm-7.out").write_text(BUG)
    records.ran(start, start + 1)
    two[1].stop(signal.SIGKILL)
    assert records.blame("--endpoint", tmp_path / "%n/agent.sock") == ("unknown", [], ["n2"])


def test_output_only_makes_suspects_and_a_fifo_is_not_read(records, tmp_path):
    records.ran(1000, 2000)
    (output := tmp_path / "slurm-7.out").write_text("srun: error: Node failure on n2\n")
    assert records.blame() == ("unknown", [], ["n2"])
    output.unlink()
    os.mkfifo(output)
    assert records.blame("--timeout", "10m") == ("unknown", [], [])


@pytest.mark.parametrize(
    ("run", "node", "expected"),
    [
        ({"state": "NODE_FAIL", "failed": "n2"}, ("idle", "", "none"), ("node", ["n2"], [])),
        ({"state": "NODE_FAIL"}, ("down", 2000, "Not responding"), ("node", ["n2"], [])),
        ({"state": "NODE_FAIL"}, ("idle", "", "none"), ("node", [], [])),
        ({}, ("down", 2300, "Not responding"), ("unknown", [], ["n2"])),
        ({}, ("idle+drain", 1990, "nodevet: kernel: GPU 3 fell off the bus"), ("node", ["n2"], [])),
        ({}, ("idle+drain", 1990, "nodevet: in maintenance"), ("unknown", [], [])),
        ({}, ("idle+drain", 1990, "new kernel"), ("unknown", [], ["n2"])),
        ({}, ("idle+drain", 9000, "nodevet: kernel: GPU 3 fell off the bus"), ("unknown", [], [])),
    ],
)
def test_slurms_state_of_a_node(records, run, node, expected):
    records.ran(1000, 2000, **run)
    records.nodes(("n2", *node))
    assert records.blame() == expected


def test_an_unknown_job_is_2_and_an_absent_slurm_is_3(records):
    assert (done := records.cli()).returncode == 2
    assert "knows no job 7" in done.stderr
    records.script("squeue", "echo 'Unable to contact slurm controller' >&2; exit 1")
    assert (done := records.cli()).returncode == 3
    assert "Unable to contact" in done.stderr
    records.script("squeue", f"touch {records.folder}/asked")
    records.config.write_text(toml({"slurm": {"bin_dir": records.folder, "conf": records.folder / "absent"}}))
    assert (records.cli().returncode, (records.folder / "asked").exists()) == (3, False)


def test_components_and_sources_are_joined_into_runs():
    rows = parse_rows(
        "7+0|7|CANCELLED by 0|0:15|1000|1100|5|GPU[01-02]\n7+1|8|FAILED|3:0|1001|1101|5|n3\n"
        "7+0|7|COMPLETED|0|1300|1400|5|n1|1|\n7+0|7|PENDING|0:0|Unknown|Unknown|5|None assigned\n7_[2-9]|7|PENDING|0\n"
    )
    found = [(run.state, run.status, run.nodes) for run in merge_runs(row.run for row in rows)]
    assert found == [("FAILED", 3, ("GPU01", "GPU02", "n3")), ("COMPLETED", 0, ("n1",))]


def test_a_node_that_went_down_as_a_forgotten_run_ended_is_the_one_that_left_no_record():
    run = PastRun(state="REQUEUED", status=137, end=datetime.fromtimestamp(2000, UTC), nodes=("n1",), missing=1)
    well = {"n1": NodeAnswer(node="n1", source=AnswerSource.HUB, culprit=Culprit.JOB, reason="")}

    def others(**down_since):
        nodes = {name: SlurmNode(frozenset({"down"}), "Not responding", since) for name, since in down_since.items()}
        return [(each.node, each.culprit, each.suspect) for each in add_node_states(well, run, nodes)[1:]]

    assert others(n2=1999, n3=500) == [("n2", "node", False)]
    assert others(n2=1999, n3=1998) == [("n2", "unknown", True), ("n3", "unknown", True)]


@pytest.mark.parametrize(
    ("run", "faults", "expected"),
    [
        ({}, ["reboot@200", "reboot@200"], ["unknown?", "unknown?"]),
        ({}, ["reboot@200", "reboot@200 xid-79@900"], ["unknown?", "node xid-79"]),
        ({}, ["", "reboot@5000"], ["job", "node reboot"]),
        ({"state": "NODE_FAIL"}, ["", "reboot@200"], ["job", "node reboot"]),
        ({"state": "NODE_FAIL"}, ["reboot@200", "reboot@200"], ["unknown?", "unknown?"]),
        ({"state": "NODE_FAIL", "failed_node": "n2"}, ["reboot@200", "reboot@200"], ["unknown?", "node reboot"]),
    ],
)
def test_a_boot_that_the_job_may_have_waited_for_names_no_node(run, faults, expected):
    def at(second):
        return datetime.fromtimestamp(int(second), UTC)

    def answer(node, text):
        about = {"check": AGENT, "subject": "node", "scope": Scope.NODE, "message": ""}
        pairs = (word.split("@") for word in text.split())
        if spells := tuple(Spell(**about, code=code, since=at(second)) for code, second in pairs):
            return blame_faults(node, AnswerSource.HUB, spells)
        return NodeAnswer(node=node, source=AnswerSource.HUB, culprit=Culprit.JOB, reason="")

    run = PastRun(**{"state": "FAILED", **run}, status=1, start=at(10), end=at(5100), nodes=("n1", "n2"))
    found = add_node_states({node: answer(node, text) for node, text in zip(run.nodes, faults, strict=True)}, run, {})
    said = [" ".join([each.culprit + "?" * each.suspect, *(fault.code for fault in each.faults)]) for each in found]
    assert said == expected

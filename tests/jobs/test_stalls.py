"""`--stall-after` on one node, and which ranks of many stand out."""

import itertools
import shlex
import sys
from types import SimpleNamespace

import pytest

from nodevet.host.job_processes import ProcessReading
from nodevet.jobs.job import spans_nodes
from nodevet.jobs.nodes import activity, stall
from nodevet.jobs.nodes.messages import Activity, Answer, Rank, StepTask
from nodevet.jobs.nodes.odd_ranks import find_odd_ranks
from nodevet.schedulers.slurm.own_job import GpuShare, parse_gpu_share


def run(agent, script, limit="1s"):
    return agent.cli("run", "--stall-after", limit, "--", "sh", "-c", script, cwd=agent.folder)


def test_a_job_that_hangs_on_a_good_node_is_ended_and_not_requeued(agent):
    done = run(agent.start(), "echo begun; exec sleep 600")
    assert done.returncode == 124
    assert "it made no progress for 1s; no rank stands out; the node is not at fault" in done.stderr
    [saved] = agent.folder.glob("nodevet-stall-*.txt")
    assert "(sleep, pid " in saved.read_text() and str(saved) in done.stderr


def test_a_stall_has_the_node_checked(agent):
    agent.switch().does(f"! ls {agent.folder}/broken")
    done = run(agent.start(), "touch broken; exec sleep 600")
    assert (
        done.returncode == 75 and "no progress for 1s" in done.stderr and "the node is at fault: probe" in done.stderr
    )


def test_a_checkpoint_is_no_stall(agent):
    write = (
        "import time\nwith open('saved', 'wb', 0) as file:\n for _ in range(250): file.write(b'x'); time.sleep(0.02)"
    )
    done = run(agent.start(), f"{sys.executable} -c {shlex.quote(write)}", "3s")
    assert (done.returncode, done.stderr) == (0, "")


class Nodes:
    """Two nodes, of which the first is idle."""

    names = ("n1", "n2")

    def __init__(self, second):
        self.second = second

    def ask(self, question):
        return {"n1": Answer(activity=Activity(False, False)), "n2": self.second}


@pytest.mark.parametrize(
    ("second", "stalls"),
    [
        (Answer(activity=Activity(False, False)), True),
        (Answer(activity=Activity(True, False)), False),
        (Answer(trouble="srun has ended"), False),
    ],
    ids=["idle", "working", "unseen"],
)
def test_a_job_has_stalled_only_if_every_node_is_seen_to_be_idle(monkeypatch, second, stalls):
    clock = itertools.count()
    monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    detector = stall.StallDetector(Nodes(second), 5, "7")
    assert any(detector.has_stalled(pid=-1) for _ in range(10)) == stalls


class Processes:
    """Made-up processes, and a node with no traffic."""

    def __init__(self, monkeypatch):
        self.readings = {}
        monkeypatch.setattr(activity.traffic, "network_bytes", lambda: 0)
        monkeypatch.setattr(activity.traffic, "flushed_bytes", lambda: 0)
        self.put(1, 0, "sh", {"SLURM_PROCID": "1"}, waits_in="do_wait")
        self.put(2, 1, "torchrun", {"SLURM_PROCID": "1"})
        self.put(3, 2, "python", {"SLURM_PROCID": "1", "RANK": "8"})
        self.put(4, 3, "wandb-core", {"SLURM_PROCID": "1", "RANK": "8"})
        self.put(5, 3, "pt_data_worker", {"SLURM_PROCID": "1", "RANK": "8"})
        self.meter = activity.ActivityMeter(self)
        self.meter.sample()

    def put(self, pid, parent, name, environment, waits_in="futex_wait"):
        self.readings[pid] = ProcessReading(pid, parent, name, environment, "sleeping", waits_in, 0.0, 0, 0, 0, 0, 0)

    def read(self):
        return self.readings.values()

    def after(self, pid, **changes):
        self.readings[pid] = self.readings[pid]._replace(**changes)
        return self.meter.sample()


@pytest.mark.parametrize(
    ("pid", "changes", "worked"),
    [
        (3, {"cpu_seconds": 100.0}, False),
        (3, {"written": 400, "write_calls": 100}, False),
        (2, {"written": 9000, "write_calls": 3}, False),
        (4, {"written": 9000, "write_calls": 1, "dirtied": 9000}, False),
        (3, {"written": 2, "write_calls": 1, "written_by_main_thread": 2}, True),
        (3, {"written": 9000, "write_calls": 3}, True),
        (3, {"dirtied": 4096}, True),
        (5, {"read": 10**9}, True),
        (3, {"exchanged": 10**9}, True),
        (2, {"exchanged": 10**9}, False),
    ],
    ids=[
        *("spinning", "heartbeats", "rendezvous", "monitor", "output", "saving in a thread", "a mapping", "loading"),
        *("an upload", "a large rendezvous"),
    ],
)
def test_what_counts_as_progress(monkeypatch, pid, changes, worked):
    assert Processes(monkeypatch).after(pid, **changes).worked == worked


@pytest.mark.parametrize(("state", "worked"), [("disk-sleep", True), ("sleeping", False)])
@pytest.mark.parametrize("counter", ["flushed_bytes", "network_bytes"])
def test_the_nodes_counters_count_only_while_the_job_could_be_their_cause(monkeypatch, counter, state, worked):
    processes = Processes(monkeypatch)
    monkeypatch.setattr(activity.traffic, counter, lambda: 10**12)
    assert processes.after(3, state=state).worked == worked


def test_a_rank_is_told_from_its_launcher_and_its_helpers(monkeypatch):
    assert Processes(monkeypatch).after(3).ranks == (Rank(8, 3, "python", "waits in futex_wait"),)


def job(*doings):
    """One task on each node. None is a task that has ended."""
    nodes = {f"n{number}": Activity(False, False) for number in range(len(doings))}
    for number, doing in enumerate(doings):
        if doing is not None:
            rank = Rank(number, 100, "python", doing, stuck=doing == "is stopped")
            nodes[f"n{number}"] = Activity(False, False, (rank,), (StepTask("1", number, len(doings)),))
    return nodes


@pytest.mark.parametrize(
    ("doings", "suspects"),
    [
        (("is busy", "waits in futex_wait", "is busy"), ["n1"]),
        (("is busy", "is stopped"), ["n1"]),
        ((None, "is busy", None), ["n1"]),
        (("is busy", "is busy", "is busy"), []),
        (("is busy", "waits in futex_wait"), []),
        (("is busy", "", "is busy", "is busy"), []),
        (("is busy", "is busy", "waits in poll", "waits in poll"), []),
        (("is stopped", "is stopped", "is stopped"), []),
        (("is busy", None, "is busy"), []),
    ],
)
def test_only_a_rank_that_differs_from_most_makes_a_suspect(doings, suspects):
    assert find_odd_ranks(job(*doings)).suspects == suspects


@pytest.mark.parametrize(
    ("command", "variables", "spans"),
    [
        (["/usr/bin/srun", "train"], {}, True),
        (["sh", "-c", "cd data;srun train"], {}, True),
        (["mpirun", "train"], {"SLURM_STEP_ID": "4294967290"}, True),
        (["python", "prepare.py"], {}, False),
        (["srun", "train"], {"SLURM_JOB_NUM_NODES": "1"}, False),
        (["mpirun", "train"], {"SLURM_STEP_ID": "0"}, False),
    ],
)
def test_which_commands_span_nodes(monkeypatch, command, variables, spans):
    monkeypatch.delenv("SLURM_STEP_ID", raising=False)
    for name, value in ({"SLURM_JOB_NUM_NODES": "3", "SLURM_JOB_NODELIST": "n[1-3]"} | variables).items():
        monkeypatch.setenv(name, value)
    assert spans_nodes(command) == spans


def test_nodes_with_unequal_shares_of_gpus_count_them_all():
    line = "     Nodes={} CPU_IDs=0-1 Mem=0 GRES=gpu:h100:{}\n".format
    assert parse_gpu_share(line("N[1-2]", "2(IDX:0,3)") + line("n3", "2(IDX:0-1)")) == GpuShare(2)
    assert parse_gpu_share(line("n[1-2]", "4(IDX:0-3)") + line("n3", "1(IDX:5)")) == GpuShare(1, complete=False)

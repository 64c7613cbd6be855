"""Whose fault the Epilog's record says that a job's end was."""

import math
import time

import pytest
from agents import nodevet, until

from nodevet.api.gate import Reply
from nodevet.jobs.gate import Gate
from nodevet.schedulers.slurm import ask

GPUS = [{"subject": f"gpu:0000:{n}b:00", "device": {"uuid": f"GPU-{n}", "index": n}, "outcome": "pass"} for n in (0, 1)]


@pytest.fixture
def probe(agent, slurm):
    agent.tables["slurm"]["every"] = "1h"
    return agent.switch()


def hook(agent, name, job, **variables):
    env = {f"SLURM_JOB_{key.upper()}": str(value) for key, value in {"id": job, **variables}.items()}
    nodevet(
        "slurm", name, "--config", agent.config, "--endpoint", agent.socket, env={"SLURMD_NODENAME": "gpu017", **env}
    )


def culprits(agent, count):
    until(lambda: len(agent.events("job")) == count, "the records")
    return {int(event.job): event.culprit for event in agent.events("job")}


def test_the_job_began_when_its_prolog_called(agent, slurm, probe):
    agent.start()
    hook(agent, "prolog", 1)
    agent.client.report("the fan rattles")
    agent.cli("clear", "--all")
    for job in (2, 3):
        hook(agent, "prolog", job)
    for job, nodes in ((1, 2), (2, 1), (3, 2)):
        hook(agent, "epilog", job, exit_code2="3:0", num_nodes=nodes)
    assert culprits(agent, 3) == {1: "node", 2: "job", 3: "unknown"}
    assert not [call for call in slurm.calls("squeue") if " -j " in call]


def test_or_else_when_slurm_says(agent, slurm, probe):
    agent.start()
    before = int(time.time())
    agent.client.report("the fan rattles")
    agent.cli("clear", "--all")
    after = math.ceil(time.time())
    until(lambda: time.time() > after, "the next second")
    starts = {1: before, 2: after}
    slurm.set(runs="".join(f"{job}|COMPLETING|1|1|0|{start}|gpu017|{job}\n" for job, start in starts.items()))
    for job in (1, 2, 3):
        hook(agent, "epilog", job, exit_code2="3:0")
    hook(agent, "epilog", 4, exit_code2="3:0", start_time=after)
    assert culprits(agent, 4) == {1: "node", 2: "job", 3: "unknown", 4: "job"}


def test_a_job_that_slurm_ended_has_a_culprit_by_its_own_gpus(agent, slurm, probe):
    jobs = {
        1: ("PENDING", 0, "node"),
        2: ("TIMEOUT", 0, "node"),
        3: ("COMPLETED", 0, None),
        4: ("TIMEOUT", 1, "job"),
        5: ("PREEMPTED", 1, "unknown"),
    }
    slurm.set(runs="".join(f"{job}|{state}|1|1|0|N/A|gpu017|{job}\n" for job, (state, _, _) in jobs.items()))
    probe.finds(*GPUS)
    agent.start()
    for job in jobs:
        hook(agent, "prolog", job)
    probe.finds(GPUS[0] | {"outcome": "fail"}, GPUS[1])
    for job, (_, gpu, _) in jobs.items():
        hook(agent, "epilog", job, exit_code2="0:0", gpus=gpu)
    assert culprits(agent, len(jobs)) == {job: culprit for job, (_, _, culprit) in jobs.items()}


@pytest.mark.parametrize(("status", "last"), [(3, ["job", "job=7", "status=3"]), (0, ["ended", "job=7", "status=0"])])
def test_an_agent_of_the_first_release_is_told_only_of_a_failure(monkeypatch, status, last):
    def answer(gate, words, *_):
        requests.append(words)
        return Reply(2, "not a request that this agent knows") if words[0] == "ended" else Reply(0, "healthy")

    requests = []
    monkeypatch.setattr(Gate, "ask", answer)
    monkeypatch.setattr(ask, "JOB_ID", "7")
    monkeypatch.setattr(ask, "job_status", lambda: status)
    assert ask.ask_agent("epilog", ["agent.sock"], 45).status == 0
    assert requests[-1][:3] == last

"""What Slurm's commands print, which holds text from users and from other releases."""

import re

from fuzzing import damaged, seeded, slow, tried
from hypothesis import example, given

from nodevet.schedulers.slurm import diagnosis, drains, ownership, state
from nodevet.schedulers.slurm.state import SlurmError

JOB = "JobId=7\n     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:h100:3(IDX:0-1,5)\n   Comment=x\n"
SAMPLES = [
    "n1|idle+drain|a,b|a|gpu:8(S:0-1)|1772452649|Prolog error\n",
    "7|RUNNING|1|1|0\n8_2|COMPLETING|0|1|3\n",
    "7|COMPLETING|1|1|0|1772452649|n1|7_3\n",
    JOB,
    "Prolog[0] = /a\nPrologTimeout = 120\nRequeueExit = 1-9,75\nHealthCheckProgram = /b\nResumeTimeout = 60 sec\n",
]


@seeded(150)
@given(damaged(SAMPLES, [*"|[]()-,=", "9" * 5000, "(null)"]))
@example(JOB.replace("IDX:0", "IDX:"))
@example(f"RequeueExit = {'9' * 5000}\nResumeTimeout = {'9' * 5000}")
def test_damaged_output_is_trouble_or_can_be_acted_on(text):
    if node := tried(state.parse_node, text, "n1", refusal=SlurmError):
        assert drains.decide(ownership.adopt(node, refused_at=1.0, drained=True), "nodevet: broken").why
        assert drains.lift(node).why
    assert (run := state.parse_run(text, "7")) is None or re.fullmatch(r"7|\d+_\d+", run.id)
    for job in tried(state.parse_jobs, text, refusal=SlurmError) or ():
        assert re.fullmatch(r"\d[\d_+]*", job.id)  # it becomes an argument of scontrol
    assert all(index.isdecimal() for index in state.parse_job_gpus(text, "n1") or ())
    assert all(remark.message for remark in diagnosis.examine_config(state.parse_config(text), reboots=True))


def test_a_range_in_a_jobs_comment_is_not_unfolded():
    for forged in ("n1 CPU_IDs=0 GRES=gpu(IDX:0-9999999)", "n[1-9999999] CPU_IDs=0 GRES="):
        assert state.parse_job_gpus(f"{JOB} Nodes={forged}\n", "n1") is None


def test_long_output_takes_linear_time():
    units = ["\n", " ", "1", "a", "|", "gpu ", " GRES="]
    for parse in (state.parse_node, state.parse_job_gpus):
        assert slow(lambda text: parse(text, "n1"), ["n1|", " Nodes=n1 CPU_IDs=0 GRES="], units, SlurmError) == []  # noqa: B023
    for parse in (state.parse_jobs, state.parse_config):
        assert slow(parse, ["", "a"], units, SlurmError) == []

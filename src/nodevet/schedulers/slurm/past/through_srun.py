"""Asks nodes that can't be reached from here, by running `nodevet blame` on them where `srun` can start at once."""

import asyncio
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from nodevet.api.wire import from_json
from nodevet.config import hosts
from nodevet.jobs.past.question import AnswerSource, NodeAnswer, RunQuestion, to_answer
from nodevet.model import Blame, one_line
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.past.runs import expand_names
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode

AT_ONCE = 64  # nodes in one step, so that their answers fit what is kept of a command's output
IMMEDIATE = 5  # seconds that srun may wait for its nodes
_SCRIPT = 'printf "%s " "$SLURMD_NODENAME"; "$@" 2>&1; exit 0'
_OURS = "ours"
_STEERS_SLURM = re.compile(r"(SLURM|SRUN|SQUEUE|SINFO|SACCT)_(?!CONF|JWT|CLUSTERS|ACCOUNT)")


@dataclass(frozen=True)
class SrunAsker:
    controller: SlurmController
    options: Sequence[str]  # for `blame` on each node
    own_job: str = ""  # the allocation that this command runs in, if any
    own_nodes: Sequence[str] = ()

    async def ask(
        self, names: Sequence[str], question: RunQuestion, nodes: Mapping[str, SlurmNode], partition: str
    ) -> dict[str, NodeAnswer]:
        """The answers of the nodes that can run a step now. One that is full delays only those that may be."""
        groups: dict[tuple[str, str | None], list[str]] = {}
        for name in names:
            if room := self._find_room(name, nodes.get(name)):
                gpus = ",".join(question.gpus[name]) if name in question.gpus else None
                groups.setdefault((room, gpus), []).append(name)
        steps = [
            self._run_step(group[start : start + AT_ONCE], question, room, gpus, partition)
            for (room, gpus), group in groups.items()
            for start in range(0, len(group), AT_ONCE)
        ]
        return {answer.node: answer for answers in await asyncio.gather(*steps) for answer in answers}

    def _find_room(self, name: str, node: SlurmNode | None) -> str | None:
        if not node or node.has("down", "not_responding") or node.waking:
            return None
        if name in self.own_nodes:
            return _OURS
        closed = node.out or node.has("reserved", "maintenance", "powering_down") or node.rebooting
        return None if closed else next((state for state in ("idle", "mixed") if node.has(state)), None)

    async def _run_step(
        self, names: Sequence[str], question: RunQuestion, room: str, gpus: str | None, partition: str
    ) -> list[NodeAnswer]:
        if room == _OURS:
            where = [f"--jobid={self.own_job}", "--overlap"]
        else:
            where = ["--time=1", *([f"--partition={partition}"] if partition else [])]
        span = f"--since=@{question.since.timestamp():.3f}", f"--until=@{question.until.timestamp():.3f}"
        blame = sys.executable, "-m", "nodevet", "blame", "--json", *span, *self.options
        size = f"--nodes={len(names)}", f"--ntasks={len(names)}", f"--nodelist={hosts.fold(names)}"
        try:
            text = await self.controller.run(
                "srun",
                *("--job-name=nodevet-blame", f"--immediate={IMMEDIATE}", "--label", "--mpi=none", "--input=none"),
                *(*size, *where, "/bin/sh", "-c", _SCRIPT, "sh", *blame),
                *([] if gpus is None else [f"--gpus={gpus}"]),
                subject=f"srun {names[0]}",
            )
        except SlurmError as error:
            return [NodeAnswer(node=name, source=AnswerSource.NONE, reason=str(error)) for name in names]
        return [_read_answer(name, said, question) for name, said in _split_by_node(text).items() if name in names]


def leave_own_allocation() -> tuple[str, tuple[str, ...]]:
    """Drops the variables that would steer Slurm's commands. Returns the job that we run in, and its nodes."""
    own = os.environ.get("SLURM_JOB_ID", ""), expand_names(os.environ.get("SLURM_JOB_NODELIST", ""))
    for name in [name for name in os.environ if _STEERS_SLURM.match(name)]:
        del os.environ[name]
    return own if own[0].isdecimal() else ("", ())


def _split_by_node(text: str) -> dict[str, str]:
    """Joins each task's output again: srun cuts a long line, and labels each piece."""
    tasks: dict[str, str] = {}
    for task, piece in re.findall(r"^ *(\d+): (.*)$", text, re.MULTILINE):
        tasks[task] = tasks.get(task, "") + piece
    return {name: said for name, _, said in (each.partition(" ") for each in tasks.values())}


def _read_answer(name: str, said: str, question: RunQuestion) -> NodeAnswer:
    try:
        return to_answer(name, AnswerSource.SRUN, from_json(said.encode(), Blame), question.end)
    except msgspec.MsgspecError:
        reason = one_line(said.removeprefix("nodevet: ")) or "it gave no answer"
        return NodeAnswer(node=name, source=AnswerSource.NONE, reason=reason, suspect="agent" in said)

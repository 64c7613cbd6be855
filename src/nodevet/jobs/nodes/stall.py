"""`--stall-after`: notices that a job makes no progress, finds out why, and saves what helps."""

import contextlib
import dataclasses
import os
import stat
import time
from pathlib import Path

from msgspec.structs import replace

from nodevet.config import Duration
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.jobs.gate import say
from nodevet.jobs.nodes.activity import ActivityMeter
from nodevet.jobs.nodes.ending import Ending
from nodevet.jobs.nodes.interfaces import JobNodes, summarize
from nodevet.jobs.nodes.messages import Activity, Question, Request
from nodevet.jobs.nodes.odd_ranks import count_ended_tasks, find_odd_ranks
from nodevet.model import Culprit, one_line

STALLED = 124  # as `timeout` exits
SAMPLES = 10  # in each `--stall-after`
RAS_TRIES = 2  # nodes that are asked; any one speaks for the whole job
_STDERR = Path("/proc/self/fd/2")


class StallDetector:
    """Says when no node has shown progress for `limit` seconds. `here` is the node whose work the command itself is."""

    def __init__(self, nodes: JobNodes, limit: float, job_id: str, here: str = "") -> None:
        self.every = max(limit / SAMPLES, 0.1)
        self._nodes = nodes
        self._limit = limit
        self._job_id = job_id
        self._here = here
        self._command: ActivityMeter | None = None
        self._seen: dict[str, Activity] = {}
        self._sampled = time.monotonic()
        self._quiet = 0.0
        self._was_blind = False
        self._log_begins = _find_log_size()

    def has_stalled(self, pid: int) -> bool:
        """Takes a sample, if one is due. `pid` is the command's."""
        if (elapsed := time.monotonic() - self._sampled) < self.every:
            return False
        self._sampled += elapsed
        self._command = self._command or ActivityMeter.of_command(pid)
        command = self._command.sample()
        # The time for which the whole job was suspended, and we with it, must not count.
        self._quiet = (
            0 if command.worked or self._have_nodes_moved(command) else self._quiet + min(elapsed, 3 * self.every)
        )
        return self._quiet >= self._limit

    def explain(self) -> Ending:
        """Tells the user what stands out, and saves the details. Call it while the job still runs."""
        silent, (ended, tasks) = self._nodes.silent(), count_ended_tasks(self._seen)
        odd = find_odd_ranks(self._seen)
        why = f"it made no progress for {Duration(self._limit)}"
        if silent:
            ending = Ending(f"{why}; {fold(silent)} does not answer", nodes=silent)
        elif ended and not (odd.suspects and self._were_ended_tasks_victims()):
            ending = Ending(f"{why}; {ended} of its {tasks} tasks had ended, and the others waited", status=1)
        elif odd.suspects:
            ending = Ending(f"{why}; {odd.sentence}; so {fold(odd.suspects)} is a suspect", nodes=odd.suspects)
        else:
            ending = Ending(f"{why}; {odd.sentence}", status=STALLED)
        self._save(ending.reason, [*silent, *odd.suspects])
        return dataclasses.replace(ending, stalled=True)

    def _have_nodes_moved(self, command: Activity) -> bool:
        answers = self._nodes.ask(Question(Request.SAMPLE))
        if troubles := {node: answer.trouble for node, answer in answers.items() if answer.trouble}:
            if not self._was_blind:
                say(f"no stall can be found while a node can't be asked: {summarize(troubles)}")
            self._was_blind = True
            return True  # it may be the one that writes a checkpoint
        seen = self._seen = {node: answer.activity for node, answer in answers.items() if answer.activity}
        if steps := seen.get(self._here):
            seen[self._here] = replace(
                steps, ranks=steps.ranks + command.ranks, traffic=steps.traffic or command.traffic
            )
        # Among hundreds of nodes, some always have other traffic.
        used = [each for each in seen.values() if each.ranks]
        return any(each.worked for each in seen.values()) or sum(each.traffic for each in used) * 2 > len(used)

    def _were_ended_tasks_victims(self) -> bool:
        """Whether they ended for want of a rank that is stuck, and not by a bug. The output is read if it is a file."""
        from nodevet.jobs.output import blame_output

        is_stuck = any(rank.stuck for each in self._seen.values() for rank in each.ranks)
        with contextlib.suppress(OSError, BadInput):
            if self._log_begins is not None:
                with _STDERR.open("rb") as log:
                    log.seek(self._log_begins)
                    shown = blame_output(log, self._nodes.names)
                return shown.culprit is not Culprit.JOB and (is_stuck or shown.timed_out)
        return is_stuck

    def _save(self, reason: str, suspects: list[str]) -> None:
        lines = [reason, ""]
        for node in self._nodes.names:
            ranks = self._seen[node].ranks if node in self._seen else None
            rows = [
                f"rank {'?' if r.number is None else r.number} ({r.name}, pid {r.pid}) {r.doing}" for r in ranks or ()
            ]
            lines += [f"{node}: {row}" for row in rows or ["no answer" if ranks is None else "no rank runs"]]
        if ras := self._read_ras(suspects):
            lines += ["", "NCCL's RAS status:", *(_printable(line) for line in ras.splitlines())]
        file = Path(f"nodevet-stall-{''.join(filter(str.isalnum, self._job_id)) or os.getpid()}-{time.time():.0f}.txt")
        try:
            with file.open("x", encoding="utf-8") as out:
                out.write("\n".join([*lines, ""]))
            saved = "the ranks' states and NCCL's RAS status" if ras else "the ranks' states"
            say(f"the job has stalled; {saved} are in {file.absolute()}")
        except OSError as error:
            say("\n".join([f"the job has stalled; cannot write {file}: {error.strerror}", *lines[2:]]))

    def _read_ras(self, suspects: list[str]) -> str:
        if self._here and self._command:
            from nodevet.host import nccl_ras

            if status := nccl_ras.read_status(self._command.processes.find()):
                return status
        running = sorted((node for node, each in self._seen.items() if each.ranks), key=suspects.__contains__)
        answers = (self._nodes.ask(Question(Request.RAS, to=node)).get(node) for node in running[:RAS_TRIES])
        return next((answer.ras for answer in answers if answer and answer.ras), "")


def _printable(line: str) -> str:
    return line if line.isprintable() else one_line(line, 1000)


def _find_log_size() -> int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISREG((info := _STDERR.stat()).st_mode):
            return info.st_size
    return None

"""Finds a job in Slurm's records: the controller's, and the database or the completion log."""

import asyncio
import contextlib
import re
from collections.abc import Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from nodevet.errors import BadInput, Unreachable
from nodevet.schedulers.slurm import state
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.past import runs
from nodevet.schedulers.slurm.past.runs import JobRow, PastRun
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode

JOB_ID = re.compile(r"[1-9][0-9]{0,9}([_+][0-9]{1,10})?")
MAX_SHARING = 64  # a job on more nodes is taken to have had all their GPUs
_PAUSES = (0.2, 0.5, 1, 1, 2)  # seconds; while a job is COMPLETING, Slurm hides how it ended


class PastJob(Struct, frozen=True, kw_only=True):
    """What Slurm still knows of a job."""

    id: str
    ids: tuple[str, ...]  # all by which a node may know it
    uid: int
    state: str  # now
    runs: tuple[PastRun, ...]
    other_failures: int = 0  # of its array, if the whole array was asked for
    # Only the controller has these.
    requeued: datetime | None = None  # the last time
    size: int = 0
    partition: str = ""
    details: str = ""  # from `scontrol -d show job`, with a user's free text


class SlurmRecords:
    def __init__(self, controller: SlurmController) -> None:
        self._controller = controller
        self._troubles: list[str] = []
        self._release = (0, 0)  # of sacct, once it has found the job in the database

    async def find_job(self, id: str) -> PastJob:
        """Raises `BadInput` if no record has the job, or `Unreachable` if one that may have it can't be read."""
        id = id.partition("+")[0]
        current = await self._read_controller(id)
        stored = await self._read_accounting(id, current)
        if not (rows := [*stored, *current]):
            if self._troubles:
                raise Unreachable(f"cannot look up job {id}: {self._troubles[0]}")
            advice = "without a database or a completion log, it forgets a job after MinJobAge"
            raise BadInput(f"Slurm knows no job {id}, or none of its tasks has started; {advice}")
        if leader := next((row.job for row in rows if "+" in row.id and row.job != id), None):
            return await self.find_job(leader)
        name, failures = _choose_task(id, rows)
        rows = [row for row in rows if row.job == name]
        last = rows[-1]
        past = runs.merge_runs(row.run for row in rows if row.uid == last.uid)  # a number is used again in time
        begun = past and last.run.nodes
        job = PastJob(
            id=name,
            ids=tuple({name: None, **{row.run.numbers[0]: None for row in rows}}),
            uid=last.uid,
            state=past[-1].state if begun else last.run.state,
            runs=tuple(past),
            other_failures=max(0, failures - 1),
        )
        return await self._add_details(job, [row for row in current if row.job == name])

    async def find_nodes(self, names: str = "") -> dict[str, SlurmNode]:
        """The state of these nodes, or of all. It is empty if the controller doesn't answer."""
        found: dict[str, SlurmNode] = {}
        with contextlib.suppress(SlurmError):
            only = ("-n", names) if names else ()
            for line in (await self._controller.run("sinfo", "-h", "-a", *only, "-O", state.NODE_FORMAT)).split("\n"):
                with contextlib.suppress(SlurmError, BadInput):  # a reason may run over several lines
                    listed = line.partition("|")[0]
                    found |= dict.fromkeys(runs.expand_names(listed), state.parse_node(line, listed))
        return found

    async def find_outputs(self, job: PastJob) -> list[str]:
        """The files that the job's last run wrote to, as far as Slurm says."""
        paths = re.findall(r"^ +Std(?:Err|Out)=(/.*)$", job.details, re.MULTILINE)
        if not job.details and self._release > (0, 0):
            with contextlib.suppress(SlurmError):
                paths = await self._read_stored_outputs(job)
        first = job.runs[-1].nodes[0] if job.runs else ""
        return list(dict.fromkeys(path.replace("%N", first) for path in paths))[:2]

    async def _read_controller(self, id: str) -> list[JobRow]:
        rows: list[JobRow] = []
        for pause in (*_PAUSES, 0):
            try:
                text = await self._controller.run("squeue", "-h", "-a", "-t", "all", "-j", id, "-O", runs.SQUEUE_FORMAT)
            except SlurmError as error:
                self._troubles += [] if "Invalid job id" in str(error) else [str(error)]
                break
            rows = runs.parse_rows(text)
            if not any(row.run.state == "COMPLETING" for row in rows):
                break
            await asyncio.sleep(pause)
        return rows

    async def _read_accounting(self, id: str, current: Sequence[JobRow]) -> list[JobRow]:
        if len(current) == 1 and current[0].more[0] == "0":
            return []  # the controller has its only run
        try:
            release = state.find_release(await self._controller.run("sacct", "-V")) or (0, 1)
            fields = runs.SACCT_FORMAT + (",FailedNode" if release >= (23, 2) else "")
            rows = runs.parse_rows(await self._controller.run("sacct", "-n", "-P", "-X", "-D", "-j", id, "-o", fields))
            self._release = release
            return [replace(row, run=replace(row.run, failed_node=row.more[0])) for row in rows]
        except SlurmError as error:
            self._note(error)
        # The log would take 7_3 for the number 7, which is another task's.
        ids = {row.run.numbers[0]: row.id for row in current} or ({} if "_" in id else {id: id})
        try:
            words = "-c", "-n", "-P", "-D", "-j", ",".join(ids), "-o", runs.COMPLETION_LOG_FORMAT
            rows = runs.parse_rows(await self._controller.run("sacct", *words)) if ids else []
            return [replace(row, id=ids[row.id]) for row in rows if row.id in ids]
        except SlurmError as error:
            self._note(error)
        return []

    def _note(self, error: SlurmError) -> None:
        if "is disabled" not in str(error):
            self._troubles.append(str(error))

    async def _add_details(self, job: PastJob, current: Sequence[JobRow]) -> PastJob:
        if not current:
            return job
        restarts, submitted, _, partition, *_ = current[0].more
        details = ""
        with contextlib.suppress(SlurmError):
            details = await self._controller.run("scontrol", "-d", "show", "job", job.id)
        named = re.findall(r"^ +FailedNode=(\S+)", details, re.MULTILINE)
        past = list(job.runs)
        if len(named) == 1 and past and past[-1].state == "NODE_FAIL":
            past[-1] = replace(past[-1], failed_node=named[0])
        return replace(
            job,
            runs=tuple(past),
            requeued=runs.parse_epoch(submitted) if int(restarts) else None,
            size=sum(int(row.more[2].partition("-")[0]) for row in current),
            partition=partition,
            details=details,
        )

    async def _read_stored_outputs(self, job: PastJob) -> list[str]:
        words = "-n", "-P", "-X", "-j", job.id, "-o"
        if self._release >= (24, 5):
            text = await self._controller.run("sacct", "--expand-patterns", *words, "StdErr,StdOut")
            if paths := [path for path in text.partition("\n")[0].split("|") if path.startswith("/")]:
                return paths
        folder = (await self._controller.run("sacct", *words, "WorkDir")).partition("\n")[0]
        return [f"{folder}/slurm-{job.id}.out"] if folder.startswith("/") else []


def find_gpus(job: PastJob, nodes: Mapping[str, SlurmNode]) -> dict[str, list[str]]:
    """The GPUs of the job's last run, on the nodes for which Slurm still says."""
    names = job.runs[-1].nodes if len(job.runs[-1].nodes) <= MAX_SHARING else ()
    has_gpus = re.search(r"(TresPer\w+|JOB_GRES)=\S*gpu", job.details)
    found = {
        name: state.parse_job_gpus(job.details, name) for name in names if name in nodes and nodes[name].counts_gpus
    }
    return {name: gpus for name, gpus in found.items() if gpus is not None and (gpus or not has_gpus)}


def _choose_task(id: str, rows: Sequence[JobRow]) -> tuple[str, int]:
    """The job that the id means, and how many of its array have failed. An array's number is also one task's own."""
    failed = {row.job for row in rows if row.run.has_failed and row.run.nodes}

    def weight(row: JobRow) -> tuple[bool, bool, bool, float]:
        ended = row.run.end.timestamp() if row.run.end else 0
        return row.job in failed, row.run.state in runs.RUNNING, id in row.run.numbers, ended

    return max(rows, key=weight).job, len(failed)

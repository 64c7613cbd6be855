"""A job's runs, and the parsers of what Slurm shows of them. No format has free text, which could forge a row."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from ClusterShell.NodeSet import NodeSet
from msgspec import Struct
from msgspec.structs import replace

from nodevet.config import hosts

SQUEUE_FORMAT = (
    "JobArrayID:|,JobID:|,State:|,exit_code:|,StartTime:|,EndTime:|,UserID:|,NodeList:|,"
    "RestartCnt:|,SubmitTime:|,NumNodes:|,Partition:|"
)
SACCT_FORMAT = "JobID,JobIDRaw,State,ExitCode,Start,End,UID,NodeList"
COMPLETION_LOG_FORMAT = "JobID,JobID,State,ExitCode,Start,End,UID,NodeList"  # it knows a job only by its number
RUNNING = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "SIGNALING", "RESIZING", "STAGE_OUT")
ENDED_BY_OTHERS = ("CANCELLED", "PREEMPTED", "REVOKED")
_ROW = re.compile(
    r"^(\d+(?:[_+]\d+)?)\|(\d+)\|([A-Z_]+)[^|\n]*\|(\d{1,9})(?::(\d{1,9}))?\|([^|\n]*)\|([^|\n]*)\|(\d{1,10})"
    r"\|([^|\n]*)(?:\|(.*))?\n",
    re.MULTILINE,
)
_TOGETHER = timedelta(minutes=1)  # the components of a heterogeneous job start within this


class PastRun(Struct, frozen=True, kw_only=True):
    """One run of a job. A job that was requeued has several."""

    state: str
    status: int | None = None  # as a shell shows it
    start: datetime | None = None
    end: datetime | None = None
    nodes: tuple[str, ...] = ()
    missing: int = 0  # how many more nodes it had, whose names are not known
    failed_node: str = ""
    numbers: tuple[str, ...] = ()  # its SLURM_JOB_ID; a heterogeneous job has several

    @property
    def has_failed(self) -> bool:
        return self.state != "COMPLETED" and self.state not in RUNNING and self.end is not None


class JobRow(Struct, frozen=True, kw_only=True):
    """One row from `squeue` or `sacct`."""

    id: str  # such as 7, 7_3 or 7+1
    uid: int
    run: PastRun
    more: tuple[str, ...]  # the fields after those that both commands have

    @property
    def job(self) -> str:
        """The components of a heterogeneous job fail together, but an array's tasks are jobs of their own."""
        return self.id.partition("+")[0]


def parse_rows(text: str) -> list[JobRow]:
    """Parses `squeue` or `sacct`. It leaves out the row for an array's tasks that have yet to start."""
    rows = []
    for id, number, state, code, signal, start, end, uid, nodes, more in _ROW.findall(text):
        if not signal:  # squeue of 22.05 shows the status of wait()
            code, signal = int(code) >> 8, int(code) & 0x7F
        run = PastRun(
            state=state,
            status=128 + int(signal) if int(signal) else int(code),
            start=parse_epoch(start),
            end=None if state in RUNNING else parse_epoch(end),  # until then it is the time limit
            nodes=expand_names(nodes),
            numbers=(number,),
        )
        rows.append(JobRow(id=id, uid=int(uid), run=run, more=tuple(more.split("|"))))
    return rows


def merge_runs(parts: Iterable[PastRun]) -> list[PastRun]:
    """The runs that have begun, oldest first. One that two sources have, or that has components, becomes one."""
    runs: list[PastRun] = []
    for part in sorted((part for part in parts if part.nodes and part.start), key=lambda part: part.start or 0):
        if runs and _is_same_run(runs[-1], part):
            runs[-1] = _join(runs[-1], part)
        else:
            runs.append(part)
    return runs


def parse_epoch(text: str) -> datetime | None:
    return datetime.fromtimestamp(int(text), UTC) if re.fullmatch(r"[1-9]\d{0,10}", text) else None


def expand_names(text: str) -> tuple[str, ...]:
    """The names in one of Slurm's lists, in Slurm's spelling."""
    if not text or text.startswith(("(", "None assigned")):
        return ()
    names = hosts.expand(text)
    return tuple(names if text == text.lower() else NodeSet(text))


def _is_same_run(run: PastRun, part: PastRun) -> bool:
    assert run.start and part.start
    return run.start == part.start or (part.numbers[0] not in run.numbers and part.start - run.start < _TOGETHER)


def _join(one: PastRun, other: PastRun) -> PastRun:
    """The state and the status are those of the part that says most."""

    def weight(run: PastRun) -> tuple[bool, ...]:
        vague = run.state in ("COMPLETED", "COMPLETING", "REQUEUED", "PENDING", *ENDED_BY_OTHERS)
        return (
            run.state in RUNNING,
            run.state == "NODE_FAIL",
            not vague,
            bool(run.status),
            run.state != "COMPLETING",
            run.has_failed,
        )

    worst = max(one, other, key=weight)
    return replace(
        worst,
        start=one.start,
        end=worst.end and max(filter(None, (one.end, other.end))),
        nodes=tuple(dict.fromkeys((*one.nodes, *other.nodes))),
        failed_node=one.failed_node or other.failed_node,
        numbers=tuple(sorted({*one.numbers, *other.numbers}, key=int)),
    )

"""What a job's guard asks its nodes, and what they answer. Both sides are the same installation of nodevet."""

import os
from collections.abc import Mapping, MutableMapping
from enum import StrEnum
from typing import Self

from msgspec import Raw, Struct

_MARK = "SLURM_NODEVET_RUN"  # srun passes on every SLURM_ variable, whatever its --export says
_NOTHING = Raw(b"null")


class RunMark(Struct, frozen=True):
    """Tells the processes that one guarded command has started through srun from all others."""

    id: str
    own_step: str  # in which the guard runs, and so srun itself

    @classmethod
    def new(cls) -> Self:
        return cls(os.urandom(8).hex(), os.environ.get("SLURM_STEP_ID", ""))

    def put_into(self, environment: MutableMapping[str, str]) -> None:
        environment[_MARK] = self.id

    def is_in(self, environment: Mapping[str, str], node: str) -> bool:
        get = environment.get
        return get(_MARK) == self.id and get("SLURMD_NODENAME") == node and get("SLURM_STEP_ID", "") != self.own_step


class Request(StrEnum):
    PING = "ping"
    GATE = "gate"
    BLAME = "blame"
    RECORD = "record"
    SAMPLE = "sample"
    RAS = "ras"
    TERMINATE = "terminate"
    KILL = "kill"
    TEST = "test"


class Question(Struct, frozen=True, omit_defaults=True):
    request: Request
    id: int = 0
    to: str = ""  # a node's name; empty for all
    watch: bool = False  # with a ping: whether to raise an alarm when a fault hits the job
    age: float = 0.0  # seconds since the job began, as the nodes' clocks may differ
    status: int = 0
    job_at_fault: bool = False
    patient: bool = False  # the answer may take any time, as a burn-in does
    order: Raw = _NOTHING  # with a test; its types are in jobs/testing/, which most guards never load


class Rank(Struct, frozen=True):
    """The main process of one of a job's ranks."""

    number: int | None
    pid: int
    name: str
    doing: str  # such as "is busy"; empty if that keeps changing
    stuck: bool = False  # it is stopped, or blocked in the kernel


class StepTask(Struct, frozen=True, array_like=True):
    """A task that srun has started."""

    step: str
    number: int
    of: int


class Activity(Struct, frozen=True):
    """What a job has done on one node since the last sample."""

    worked: bool  # it wrote, or read much
    traffic: bool  # it may have exchanged data with other nodes
    ranks: tuple[Rank, ...] = ()
    tasks: tuple[StepTask, ...] = ()


class Answer(Struct, frozen=True, omit_defaults=True):
    """A node's answer. Which fields are set depends on the question."""

    id: int = 0
    reason: str = ""  # why the job may not start, or for the `culprit`
    culprit: str = ""
    at_fault: bool = False  # as `Attribution.node_at_fault`
    activity: Activity | None = None
    ras: str = ""
    reply: Raw = _NOTHING  # to an order
    warnings: tuple[str, ...] = ()
    alarm: str = ""  # a fault that hits the job; it comes unasked
    bad_input: str = ""  # a mistake in the guard's options
    trouble: str = ""  # why the node could not be asked, which is no sign of a fault

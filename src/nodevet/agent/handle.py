"""Everything that a scheduler's integration may know of the agent, and what it must offer in return.

To add a scheduler NAME, make the folder `schedulers/NAME/`, and add NAME to `SCHEDULERS` in `cli/wiring.py`.
The folder's `integration.py` defines `INTEGRATION`, an `Integration`. A `[NAME]` table then turns it on.
To judge a verdict, use `policy.admit` (may work start?) and `policy.evictions` (must running work leave?).
`tests/agent/test_handle.py` has a small, complete example.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from msgspec import Struct

from nodevet import policy
from nodevet.api.fleet import Disruption
from nodevet.errors import BadInput
from nodevet.host.gpu_inventory import InventoryGpu, MigDevice, MigStrategy
from nodevet.model import (
    AGENT,
    Decision,
    Event,
    Finding,
    Granted,
    JobCount,
    Outcome,
    Refused,
    Remedy,
    Subject,
    Verdict,
    one_line,
)
from nodevet.policy import repairs
from nodevet.policy.record import RepairAttempt

if TYPE_CHECKING:
    from nodevet.agent.core import Agent

# And what is defined here.
__all__ = ["Disruption", "InventoryGpu", "MigDevice", "MigStrategy", "RepairAttempt"]
MAINTENANCE_LEASE = 3600.0  # seconds
Options = TypeVar("Options", bound=Struct)


class Scheduler(Protocol):
    """What an integration implements. In observe mode it lifts what keeps work out, and no repair is asked of it."""

    async def reconcile(self) -> None:
        """Keeps the scheduler in step with the verdict, until it is cancelled. If it raises, it is started again."""

    async def may_repair(self, attempt: RepairAttempt) -> Decision:
        """Refuses while the repair would hit jobs, more jobs may still come, or the scheduler can't be read."""

    async def count_jobs(self, *, changed: bool) -> JobCount:
        """Counts the node's jobs under a hold, with `JobCount.of` or `JobCount.unknown`.

        Thousands of nodes may call it at once. `changed` says that the hold is new, or that a job has ended.
        """


@runtime_checkable
class Rebooter(Protocol):
    """A `Scheduler` that can reboot the node. With any other, `repair.reboot_command` is used."""

    async def reboot(self, attempt: RepairAttempt) -> None:
        """Asks for a reboot after which the node stays out of service, or raises `RepairError`."""


@runtime_checkable
class GpuWithholder(Protocol):
    """A `Scheduler` that may keep work off single GPUs. With any other, a test of one GPU holds the whole node."""

    @property
    def withholds_gpus(self) -> bool:
        """Whether it is set up to."""

    async def count_jobs_on(self, subjects: Collection[str]) -> JobCount:
        """Like `count_jobs`, for the jobs that have any of these GPUs."""


@runtime_checkable
class GpuClientPauser(Protocol):
    """A `Scheduler` that itself runs clients of the GPUs, which block a reset. Both calls may raise `RepairError`."""

    async def pause_gpu_clients(self) -> bool:
        """Takes them off the node, and waits for that. Returns whether there were any."""

    async def resume_gpu_clients(self) -> None:
        """Undoes a pause, also one from before the agent started."""


class RepairError(Exception):
    """A repair can't go ahead, or has failed. The verdict shows the text."""


class RemarkLevel(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


class Remark(Struct, frozen=True):
    """One line of `nodevet doctor`."""

    level: RemarkLevel
    about: str
    message: str


class NodeSettings(NamedTuple):
    """The part of the agent's configuration that concerns a scheduler."""

    node: str
    observing: bool
    socket: str  # the path of the agent's socket; empty if it listens only on TCP
    deep_checks: frozenset[str]  # no timer runs these again
    writes_nfd_file: bool  # Node Feature Discovery publishes the labels
    repairs: bool
    reboots: bool
    has_reboot_command: bool


class Withdrawal(Struct, frozen=True):
    """What `nodevet withdraw` did to one node."""

    node: str
    removed: tuple[str, ...] = ()  # such as "the drain"
    problem: str = ""  # why something of ours may be left
    advice: str = ""  # what only the operator can remove


@dataclass(frozen=True)
class Integration(Generic[Options]):
    """A scheduler's table of options, how to start it, what `doctor` says about its set-up, and how to leave it."""

    options: type[Options]
    create: Callable[["AgentHandle", Options], Scheduler]  # called again when a reload changes the options
    examine: Callable[[NodeSettings, Options], Awaitable[list[Remark]]]
    # Removes all that we wrote, from this node or, given True, from every node. It has no agent.
    withdraw: Callable[[NodeSettings, Options, bool], Awaitable[list[Withdrawal]]] | None = None


class EndedJob(NamedTuple):
    """A job that has ended, as its scheduler's hook tells it."""

    id: str
    uid: int | None
    nodes: int
    status: int = 0  # 0 may hide that the scheduler ended it


class JobEnding(StrEnum):
    """How the scheduler says that a job ended. The value completes "job 7 ..."."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    CANCELLED = "was cancelled"
    PREEMPTED = "was preempted"
    REQUEUED = "was requeued"
    LOST_A_NODE = "lost a node"


class JobRun(NamedTuple):
    """What a scheduler knows of a run that has ended."""

    ending: JobEnding | None = None
    started: float | None = None  # in seconds since 1970


class GpuInventory(NamedTuple):
    """NVIDIA's GPUs, including those that have gone, and how they are to be handed out."""

    gpus: list[InventoryGpu]
    mig_strategy: MigStrategy
    driver_missing: bool | None  # None until the check has polled, which is again so after a reload


class AgentHandle:
    """A scheduler's view of the node. A simple one needs only `settings`, `verdicts` and `record_event`."""

    def __init__(self, agent: "Agent", name: str) -> None:
        self._agent = agent
        self._ledger = agent.ledger
        self._name = name
        self.host = agent.host  # runs the scheduler's commands, and anything else that can hang, in a child

    @property
    def settings(self) -> NodeSettings:
        """The current settings. A reload may change them."""
        return self._agent.settings.for_schedulers

    @property
    def verdict(self) -> Verdict:
        return self._ledger.verdict

    def verdicts(self) -> AsyncIterator[Verdict]:
        """Yields the verdict now, and again when it changes in more than its messages."""
        return self._ledger.verdicts()

    def next_change(self) -> asyncio.Event:
        """An event that is set at the next change of the verdict or the history. Take it before reading either."""
        return self._ledger.next_change()

    def has_fresh_results(self) -> bool:
        """Whether every quick check has run since the agent started, and none has kept a Prolog waiting in vain.

        Until then, the verdict is no reason to put the node back into service.
        """
        runners = self._agent.pool.runners.values()
        return all((each.finished and not each.overdue) or each.paused or each.check.deep for each in runners)

    # Devices

    def labels(self) -> dict[str, str] | None:
        """The node's labels, as GPU Feature Discovery spells them. None while they are not known yet."""
        return self._agent.known_labels()

    def gpus(self) -> GpuInventory | None:
        """The GPUs, or None if no check looks at them."""
        from nodevet.checks.gpu.check import GpuCheck

        checks = [each.check for each in self._agent.pool.runners.values() if isinstance(each.check, GpuCheck)]
        if not (check := min(checks, key=lambda check: check.deep, default=None)):
            return None
        driver_missing = check.driver_missing() if check.has_polled() else None
        return GpuInventory(check.inventory(), check.mig_strategy, driver_missing)

    def checks_without_driver(self) -> list[str]:
        """The checks that don't pass, and whose devices have no driver yet."""
        runners = self._agent.pool.runners
        names = [check.name for check in self.verdict.checks if check.outcome not in (Outcome.SKIP, Outcome.PASS)]
        return [name for name in names if name in runners and runners[name].check.driver_missing()]

    @contextlib.contextmanager
    def withholding_gpus(self) -> Iterator[None]:
        """Declares that the scheduler keeps faulty GPUs from new work, so that the rest of the node can go on."""
        self._agent.withholds_gpus = True
        try:
            yield
        finally:
            self._agent.withholds_gpus = False

    # Holds and permits

    async def set_maintenance(
        self, by: str, reason: str | None, lease: float = MAINTENANCE_LEASE, *, admits_jobs: bool = False
    ) -> None:
        """Starts or renews maintenance, or with no reason ends it. Somebody else's maintenance is left alone.

        Call it at least twice in each `lease`, or the maintenance lapses. With `admits_jobs`, see `before_fresh_run`.
        """
        current, now, span = self.verdict.maintenance, datetime.now(UTC), timedelta(seconds=lease)
        if current and current.by != by:
            return
        if reason and (not current or current.until - now < span / 2 or current.admits_jobs != admits_jobs):
            await self._agent.maintain(now + span, by, reason, admits_jobs=admits_jobs)
        elif current and not reason:
            await self._agent.maintain(now, by, "")

    @contextlib.contextmanager
    def before_fresh_run(self, call: Callable[[], Awaitable[None]]) -> Iterator[None]:
        """Has the agent call this before it runs checks for a caller, such as a job's Prolog."""
        self._agent.before_fresh_run.append(call)
        try:
            yield
        finally:
            self._agent.before_fresh_run.remove(call)

    async def admit_work(self, subjects: Collection[str]) -> Decision:
        """Call it just before work starts on these GPUs. It ends a test that gives way, and refuses while one runs."""
        await self._agent.holds.make_way(subjects)
        hold = self.verdict.closing_hold
        if hold and not hold.waiting and not policy.may_start(self.verdict, subjects):
            return Refused(hold.sentence)
        self._agent.holds.note_admission(0, subjects)
        return Granted()

    async def permit(self, action: Disruption) -> Decision:
        """Asks whether running work may be disrupted now. Ask just before each eviction."""
        return await self._agent.permit(action)

    def reboot_ahead(self) -> bool:
        """Whether the next repair is `repair.reboot_command`. One GPU's fault leads to it once resets have failed."""
        options, ledger = self._agent.settings.repair, self._ledger
        if not options or not options.reboot_command:
            return False
        return repairs.reboot_ahead(ledger.record, ledger.verdict, ledger.now(), options.allowed)

    async def will_repair(self) -> bool:
        """Whether the agent can still do something itself about a fault that needs a reset or a reboot."""
        from nodevet.agent.mirror import forgets_at_boot

        settings, ledger = self._agent.settings, self._ledger
        if not settings.repair:
            return False
        allowed = set(settings.repair.allowed)
        if not settings.repair.reboot_command or await forgets_at_boot(settings.agent):
            allowed.discard(Remedy.REBOOT)
        step = repairs.next_repair(ledger.record, ledger.verdict, ledger.now(), allowed)
        return not isinstance(step, repairs.GivenUp)

    # History and stored state

    async def record_event(self, code: str, message: str) -> None:
        """Adds an action to the node's history. The code starts with the scheduler's name, as in `slurm-drained`."""
        await self._ledger.record_event(code, message)

    @contextlib.contextmanager
    def explaining_job_ends(self, find: Callable[[EndedJob], Awaitable[JobRun]]) -> Iterator[None]:
        """Has the agent call this for a job whose ending or start it doesn't know, and record the answer."""
        self._agent.jobs.find_ending = find
        try:
            yield
        finally:
            self._agent.jobs.find_ending = None

    async def events(self) -> AsyncIterator[Event]:
        """Yields the events since the agent started, or since a reload added this scheduler.

        An event is dealt with once the next is asked for. A later call goes on from there, also after a reload.
        """
        async for event in self._ledger.events(self._agent.event_cursors[self._name]):
            yield event
            self._agent.event_cursors[self._name] = event.id

    async def open_fault(self, code: str, message: str) -> None:
        """Opens a critical fault of the node, whose check is `agent`. It lasts until it is cleared."""
        finding = Finding(Subject.NODE, Outcome.FAIL, code, one_line(message), Remedy.INVESTIGATE)
        await self._ledger.apply(partial(policy.report, finding=finding, by=AGENT, check=AGENT))

    async def clear_fault(self, code: str, reason: str) -> None:
        """Clears a fault that `open_fault` opened, unless somebody has done so since the verdict was published."""
        with contextlib.suppress(BadInput):
            await self._agent.clear((AGENT, code), self._name, reason)

    @property
    def notes(self) -> dict[str, Any]:
        """What this scheduler remembers, as JSON. It is stored with the next event or fault, or by `save_notes`."""
        return self._agent.notes(self._name).data

    async def save_notes(self) -> None:
        await self._ledger.apply(policy.advance)

"""The one fallback: what judges the node in place of an agent that is away, or beside one that answers.

docs/operate/jobs.md has the table of which source counts when.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from nodevet.agent import once, settings, store
from nodevet.agent.settings import Settings
from nodevet.agent.snapshot import Snapshot
from nodevet.api import last_verdict
from nodevet.api.last_good import document_for_client
from nodevet.api.last_verdict import LastVerdict
from nodevet.checks import Check
from nodevet.errors import BadInput, NoAnswer
from nodevet.host import allocation
from nodevet.host.subject_locks import SubjectLocks
from nodevet.jobs.answers import CONFIRM_AFTER, FRESH, RESTART, Attribution
from nodevet.jobs.assessment import Assessment, SourcedVerdict
from nodevet.jobs.health_check import NOT_STARTED
from nodevet.jobs.job import Job
from nodevet.model import Fault, Spell
from nodevet.policy.blame import LONGEST_DELAY
from nodevet.policy.record import Cap, CapStage


class Fallback:
    """Runs the checks that no agent runs, one round at a time. A round's result serves for `cache` seconds."""

    def __init__(self, config: Path | None = None, scripts: Mapping[str, Check] = {}, cache: float = 0) -> None:
        self.scripts = scripts
        self.new_failure = threading.Event()  # set when a round finds a failure that a second one should confirm
        self._config = config
        self._cache = cache
        self._round = threading.Lock()
        self._loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._locks = SubjectLocks()  # kept with the loop, so that stuck children can't pile up
        self._latest: Assessment | None = None
        self._latest_beside: str | None = None  # the agent that answered then
        self._began = self._ended = -math.inf
        self._failing_since: dict[str, float] = {}
        self._last_failure: tuple[float, Assessment] | None = None

    @property
    def has_own_checks(self) -> bool:
        return bool(self.scripts or self._config)

    def require_valid_config(self, sockets: list[str]) -> None:
        """Raises `BadInput` for a mistake in the user's own file, which would otherwise leave the job unchecked."""
        left = last_verdict.read_all(sockets).values()
        if self._config and not any(last.has_config(self._config) for last in left):
            settings.load(self._config, schedulers=None)

    def assess(self, sockets: list[str], agent: str | None, *, fresh: bool, after_failure: bool = False) -> Assessment:
        """Judges the node. `agent` is the one of the `sockets` that answers, if one does.

        A `fresh` round is shared only by those who asked before it began.
        Raises `BadInput` if the first round shows that a user's script can't be started.
        """
        asked = _clock()
        if not fresh and self._latest and agent == self._latest_beside and asked - self._ended < self._cache:
            return self._latest
        with self._round:
            if not self._latest or self._began < asked or agent != self._latest_beside or after_failure:
                began = _clock()
                assessment = self._loop.run(self._run(sockets, agent, after_failure))
                if not self._latest and (fault := _find_unstarted(assessment)):
                    raise BadInput(f"--health-check: {fault.message}")
                self._latest = self._track(assessment, began)
                self._latest_beside = agent
                self._began = began
                self._ended = _clock()
            return self._latest

    def find_fault_since(self, now: Assessment, job: Job) -> Attribution | None:
        """What a fault says of the job's failure: one in this assessment, or confirmed by another during the job."""
        faults = now.critical_faults(job.gpus)
        window = min(_clock() - job.began, LONGEST_DELAY.total_seconds())
        if self._last_failure and self._last_failure[0] >= _clock() - window:
            faults += self._last_failure[1].critical_faults(job.gpus)
        blamed: list[Fault | Spell] = [fault for fault in faults if not fault.silenced]
        blamed += (
            each for each in now.moments(job.gpus) if each.until and each.until.timestamp() > time.time() - window
        )
        if not blamed:
            return Attribution("unknown", f"a silenced fault overlapped it: {_describe(faults[0])}") if faults else None
        first = min(blamed, key=lambda fault: fault.shared)
        enforced = any(not fault.observed for fault in blamed)
        return Attribution("shared" if first.shared else "node", _describe(first), node_at_fault=enforced)

    def _track(self, assessment: Assessment, began: float) -> Assessment:
        """Notes how long each check has been failing, and marks the failures that are not confirmed yet."""
        if assessment.failing - self._failing_since.keys():
            self.new_failure.set()
        self._failing_since = {name: self._failing_since.get(name, began) for name in assessment.failing}
        young = frozenset(
            name
            for name, since in self._failing_since.items()
            if began - since < max(CONFIRM_AFTER, assessment.fail_for.get(name, 0))
        )
        assessment = replace(assessment, unconfirmed=young)
        if assessment.failing - young:
            self._last_failure = _clock(), assessment.confirmed()
        return assessment

    async def _run(self, sockets: list[str], agent: str | None, after_failure: bool) -> Assessment:
        if not self.scripts:
            return await self._assess_node(sockets, agent, after_failure)
        verdict, node = await asyncio.gather(
            once.check_once(settings.AgentOptions(), self.scripts, locks=self._locks),
            self._assess_node(sockets, agent, after_failure),
        )
        sources = (SourcedVerdict(verdict, allocation.confined()), *node.sources)
        return replace(node, sources=sources, only_scripts=not node.sources)

    async def _assess_node(self, sockets: list[str], agent: str | None, after_failure: bool) -> Assessment:
        """All but the scripts: the configuration's checks, and the stored faults of the agents that are away."""
        config = self._config
        left = last_verdict.read_all(sockets)
        owners = [socket for socket, last in left.items() if last.has_config(config)]
        if agent and (not config or agent in owners):
            return Assessment()
        away = {socket: last for socket, last in left.items() if socket in owners or not agent}
        if left and not config and all(left[socket].has_other_rights for socket in owners):
            return last_verdicts(away)  # the default checks are not that agent's, or we lack its rights
        try:
            loaded = settings.load(config, schedulers=None)  # anew, or a check of a log would not see a line again
        except BadInput as error:
            return replace(last_verdicts(away), trouble=str(error))
        if agent and agent not in left and agent == loaded.agent.endpoint.path:
            return Assessment(trouble=f"the agent doesn't say which checks it runs, so {config} is taken for its own")
        if not (config or owners) and self.scripts and not os.access(loaded.agent.state_dir / store.FILE, os.R_OK):
            return Assessment()
        beside_agent = bool(agent or left) and not owners
        if beside_agent:  # the default checks are that agent's business: it knows what was silenced or cleared
            named = document_for_client(config, "checks").table("checks").values
            own = {name: check for name, check in loaded.checks.items() if {name, name.split(".")[0]} & named.keys()}
            loaded = structs.replace(loaded, checks=own)
        run = partial(check_in_place_of_agent, loaded, config, within=FRESH, locks=self._locks)
        assessment = await run(away, with_store=not beside_agent)
        if after_failure and any(each.verdict.maintenance or each.verdict.starting for each in assessment.sources):
            hidden = await run(away, with_store=False)  # maintenance and a boot both hide a failing check
            assessment = replace(assessment, sources=assessment.sources + hidden.sources)
        return assessment


async def check_in_place_of_agent(
    loaded: Settings,
    config: Path | None,
    away: Mapping[str, LastVerdict],
    *,
    within: float,
    with_store: bool = True,
    locks: SubjectLocks | None = None,
) -> Assessment:
    """Runs the quick checks for up to `within` seconds, on top of the stored faults of the agents that are `away`."""
    deadline, stored, trouble = time.monotonic() + within, Snapshot(), None
    in_store = [socket for socket, last in away.items() if last.has_state_dir(loaded.agent.state_dir)]
    if with_store and (in_store or not away):
        try:
            stored = await once.read_stored(loaded.agent, within / 2)
        except NoAnswer as error:
            trouble = str(error)
    # Only an agent follows a reservation. It may be over, and then a job must not pass unchecked.
    stored.record.holds = tuple(hold for hold in stored.record.holds if not hold.admits_jobs)
    own = next((last for last in away.values() if last.has_config(config)), None)
    # The hub's last answer counts for as long as the agent's last verdict says so.
    is_capped = own and any(fault.capped for fault in own.verdict.faults)
    stored.record.cap = Cap(last_verdict.CAP_STANDS, CapStage.CAPPED, "the agent is away") if is_capped else Cap()
    if own and not stored.record.boot_id:
        # Only the store knows what is silenced, and which lines of a log have been dealt with.
        silences = own.standing().silences
        silenced = {silence.check for silence in silences if silence.is_whole}
        stored.record.fault_silences = tuple(silence for silence in silences if not silence.is_whole)
        rest = {name: each for name, each in loaded.checks.items() if not (name in silenced or "logs" in each.groups)}
        loaded = structs.replace(loaded, checks=rest)
    # No job is ended for what an agent that is only restarting, or one with more rights, may not find.
    least = 0 if not own else math.inf if own.has_other_rights else RESTART
    fail_for = {name: max(least, check.fail_for) for name, check in loaded.checks.items()}
    verdict, overdue, moments = await once.check_on_top_of(stored, loaded, deadline - time.monotonic(), locks)
    sources = (*last_verdicts(away).sources, SourcedVerdict(verdict, allocation.confined(), moments=moments))
    late = f"{overdue[0]}: no result within {within:.0f}s" if overdue else None
    return Assessment(sources, overdue=late, trouble=trouble, fail_for=fail_for)


def last_verdicts(away: Mapping[str, LastVerdict]) -> Assessment:
    """What the agents at these sockets said last."""
    return Assessment(
        tuple(SourcedVerdict(last.standing(), last.confined, path + last_verdict.SUFFIX) for path, last in away.items())
    )


def _describe(fault: Fault | Spell) -> str:
    return f"{fault.check}: {fault.message}"


def _find_unstarted(assessment: Assessment) -> Fault | None:
    return next((f for source in assessment.sources for f in source.verdict.faults if f.code == NOT_STARTED), None)


def _clock() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)

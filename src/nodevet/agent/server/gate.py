"""The agent's side of the job gates' one-line protocol, which `nodevet.api.gate` describes."""

import asyncio
import os
import re
import time
from datetime import UTC, datetime

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.handle import EndedJob
from nodevet.agent.overdue import overdue_checks
from nodevet.api import privacy
from nodevet.api.gate import NODE_AT_FAULT, REFUSED, parse_request
from nodevet.api.job_gpus import JobGpus
from nodevet.api.serving import callers
from nodevet.api.serving.lines import encode_reply
from nodevet.errors import BadInput, NoAnswer, NodevetError
from nodevet.model import DEEP, Culprit, Refused
from nodevet.policy.lifecycle import CLOCK_STEP

MAX_REQUEST = 4096
Options = dict[str, str]
_OPTIONS = {"fresh", "group", "within", "gpus", "node_gpus", "since", "job", "status", "uid", "nodes"}


class GateProtocol(asyncio.Protocol):
    """Answers one request, and closes the connection."""

    def __init__(self, agent: Agent) -> None:
        self.calls = 0
        self._agent = agent
        self._request = b""
        self._overdue: list[str] = []
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if not self._task:
            self._request += data
            if b"\n" in data or len(self._request) > MAX_REQUEST:
                self.calls, self._task = 1, asyncio.create_task(self._answer())

    def eof_received(self) -> bool:
        # It may still be reading, as after `echo ... | nc -U`; but a wait would then hold its place for ever.
        return bool(self._task) and not re.search(rb" (wait|worker)", self._request)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._task:
            self._task.cancel()

    async def _answer(self) -> None:
        try:
            status, sentence = await self._decide(self._request.partition(b"\n")[0])
        except NodevetError as error:
            status, sentence = error.exit_status, str(error)
        self._transport.write(encode_reply(status, sentence))
        self._transport.close()

    async def _decide(self, line: bytes) -> tuple[int, str]:
        if len(line) > MAX_REQUEST:
            raise BadInput(f"a request may have at most {MAX_REQUEST} bytes")
        verb, options = parse_request(line)
        if verb == "ping":
            return 0, "here"
        if verb == "withdraw":
            callers.CURRENT.get().require_operator("withdraw the node")
            await self._agent.withdraw()
            return 0, self._agent.settings.agent.node
        if verb == "nojobs":  # from Slurm's health check, in case an Epilog was missed
            callers.CURRENT.get().require_operator("say that Slurm has no job here")
            self._agent.holds.admitted.slurm_jobs.clear()
            return 0, "noted"
        handlers = {
            "gate": self._gate,
            "blame": self._blame,
            "wait": self._wait,
            "job": self._job,
            "ended": self._ended,
            "worker": self._worker,
        }
        if verb not in handlers:
            raise BadInput("not a request that this agent knows")
        for stranger in options.keys() - _OPTIONS:
            raise BadInput(f"this agent does not know the option {stranger[:64]!r}")
        if verb == "worker":
            return await self._worker(options)
        if verb == "gate" and options.get("job"):  # before the checks: what they find is this job's to meet
            self._agent.jobs.note_start(callers.CURRENT.get(), options["job"])
        if verb == "gate" and _announces_work(options) and DEEP not in _groups(options):
            await self._agent.holds.make_way(self._gpus(options))  # first, so that no check meets a test's load
        if "fresh" in options or "group" in options:
            await self._run_checks(options)
        else:
            if verb == "blame":
                await self._agent.pace(callers.CURRENT.get())
            await self._agent.current_verdict(self._gpus(options))
        return await handlers[verb](options)

    async def _run_checks(self, options: Options) -> None:
        agent, groups = self._agent, _groups(options)
        within = _number(options, "within") if "within" in options else None
        epoch, asked_at = _epoch(), asyncio.get_running_loop().time()
        await agent.run_checks(callers.CURRENT.get(), groups=groups, within=within)
        if within is not None:
            self._overdue = overdue_checks(agent.pool, agent.ledger, agent.pool.select(groups=groups), asked_at)
        for name in self._overdue if callers.CURRENT.get().operator else ():
            agent.pool.runners[name].overdue = True
        if "since" in options and abs(step := _epoch() - epoch) > CLOCK_STEP.total_seconds():
            options["since"] = f"{max(0, _number(options, 'since') + step):.3f}"

    async def _gate(self, options: Options) -> tuple[int, str]:
        """With `job`, the work is part of a job that the scheduler has placed here."""
        agent, caller, gpus, is_work = self._agent, callers.CURRENT.get(), self._gpus(options), _announces_work(options)
        if is_work:
            await agent.holds.make_way(gpus)
        verdict = agent.ledger.verdict if caller.operator else privacy.public_verdict(agent.ledger.verdict)
        from_prolog = bool(options.get("job") and caller.operator)
        # With no scheduler table, only the Prolog keeps Slurm's new jobs out.
        counted = "job" in options and (bool(agent.settings.schedulers) if from_prolog else agent.holds.counts_placed)
        if isinstance(answer := policy.admit(verdict, gpus, counted=counted), Refused):
            if from_prolog and policy.obstacles(verdict, gpus):
                await agent.jobs.record_refusal(caller, options["job"], answer.reason)
            return REFUSED, f"{verdict.node} is {verdict.state}: {answer.reason}"
        if self._overdue:
            raise NoAnswer(f"{self._overdue[0]}: no result within {_number(options, 'within'):.0f}s")
        if DEEP in _groups(options) and (doubt := policy.find_reason_untested(verdict)):
            raise NoAnswer(doubt)
        if is_work and not (counted and verdict.closing_hold):  # a closed node's count of 0 rules out counted work
            agent.holds.note_admission(caller.pid, gpus)
        if from_prolog and not agent.settings.schedulers:
            agent.holds.admitted.slurm_jobs.add(options["job"][:64])
        return 0, verdict.state

    async def _worker(self, options: Options) -> tuple[int, str]:
        """Counts as a job until the caller hangs up. It is for a worker whose tasks ask no gate."""
        holds, gpus = self._agent.holds, self._gpus(options)
        with holds.admitted.running_worker(policy.subjects_of(self._agent.ledger.verdict, gpus)):
            await holds.make_way(gpus)
            return await asyncio.Future()

    async def _blame(self, options: Options) -> tuple[int, str]:
        since = datetime.fromtimestamp(_number(options, "since"), UTC)
        answer = await self._agent.jobs.blame(callers.CURRENT.get(), since, None, self._gpus(options))
        if "status" in options:
            await self._job(options, answer.culprit)
        return NODE_AT_FAULT if any(not fault.observed for fault in answer.faults) else 0, answer.sentence

    async def _wait(self, options: Options) -> tuple[int, str]:
        """Answers once a fault hits the job. A shared one never disrupts it, nor does a repair that can wait."""
        async for verdict in self._agent.ledger.verdicts():
            if hits := [each for each in policy.obstacles(verdict, self._gpus(options)) if not each.lets_jobs_finish]:
                break
        return NODE_AT_FAULT, f"the node is at fault: {hits[0].check}: {hits[0].message}"

    async def _job(self, options: Options, culprit: Culprit | None = None) -> tuple[int, str]:
        status = _status(options)
        uid = int(_number(options, "uid")) if "uid" in options else None
        await self._agent.jobs.record(callers.CURRENT.get(), options.get("job", ""), status, culprit, uid)
        return 0, "noted"

    async def _ended(self, options: Options) -> tuple[int, str]:
        if not re.fullmatch(r"[0-9]{1,20}", job := options.get("job", "")):
            raise BadInput("job must be a number")
        if callers.CURRENT.get().operator:  # first, since the event of its end starts a count
            self._agent.holds.admitted.slurm_jobs.discard(job)
        uid = int(_number(options, "uid")) if "uid" in options else None
        nodes = int(_number(options, "nodes")) if "nodes" in options else 1
        ended = EndedJob(job, uid, nodes, _status(options) if "status" in options else 0)
        since = datetime.fromtimestamp(_number(options, "since"), UTC) if "since" in options else None
        await self._agent.jobs.record_end(callers.CURRENT.get(), ended, since, self._gpus(options))
        return 0, "noted"

    def _gpus(self, options: Options) -> list[str] | None:
        return JobGpus.from_options(options).as_seen(self._agent.ledger.plan.confined)


def _announces_work(options: Options) -> bool:
    """Whether work follows a yes, so that an idle test must give way."""
    if "status" in options:  # a supervisor's watch
        return False
    if "job" in options or "within" in options:  # with no job, it is Slurm's Epilog or health check
        return "job" in options
    is_probe = not options and callers.CURRENT.get().operator and "KUBERNETES_SERVICE_HOST" in os.environ
    return not is_probe  # the kubelet asks so whether our own pod is alive


def _epoch() -> float:
    """The time of the boot by the wall clock, which moves when that clock is set."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def _groups(options: Options) -> list[str]:
    return [*filter(None, options.get("group", "").lower().split(","))]


def _status(options: Options) -> int:
    return int(min(_number(options, "status"), 65535))


def _number(options: Options, key: str) -> float:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,9})?", options.get(key, "")):
        raise BadInput(f"{key} must be a number")
    return float(options[key])

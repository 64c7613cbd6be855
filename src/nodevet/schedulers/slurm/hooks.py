"""The hooks' slow way: the verdict is bad, or no agent answers. `cli.fast_slurm` has the good case."""

import asyncio
import contextlib
import fcntl
import time
from collections.abc import Iterator

from nodevet.api import last_verdict
from nodevet.api.gate import NO_ANSWER, NODE_AT_FAULT, REFUSED, Reply
from nodevet.host import Host
from nodevet.jobs import gate
from nodevet.model import Verdict, one_line
from nodevet.schedulers.slurm import drains, ownership, requeues, state, traces
from nodevet.schedulers.slurm.ask import JOB_ID, job_status
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.drain_steps import DrainStep
from nodevet.schedulers.slurm.judgement import HookSettings, Judgement, clear_inherited, judge, seconds_until
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError, SlurmNode

ASK_EVERY = 2.0  # seconds, while a job waits for its node to start
LONGEST_WAIT = 1800
SPARE = 10.0  # seconds that such a wait leaves for a drain, and again before Slurm's own limit


class Hook:
    """One run of a hook. `refuses` is kept true to what is known so far, for whoever ends it at its `deadline`."""

    def __init__(self, name: str, began: float, timeout: float, reply: Reply | None) -> None:
        """`reply` is what the agent told the fast way, if one listened."""
        self.refuses = bool(reply and reply.answered and reply.status in (REFUSED, NO_ANSWER))
        self.deadline = began + timeout
        self._name = name
        self._began = began
        self._reply = reply
        self._socket = ""

    def start_from_last_verdict(self, socket: str) -> None:
        """If no agent has answered, the verdict that it left stands until the hook knows better."""
        self._socket = socket
        if not (self._reply and self._reply.answered):
            left = last_verdict.read_all([socket]).values()
            is_bad = any(drains.drain_reason(last.standing()) for last in left)
            self.refuses = is_bad and not traces.is_withdrawn(socket)

    def run(self, settings: HookSettings, node: str) -> None:
        self.start_from_last_verdict(settings.endpoint.path)
        if traces.is_withdrawn(self._socket):
            self.refuses = False
            say("nodevet is withdrawn from this node, so this hook does nothing")
        elif self._name == "healthcheck" and not self._lock():
            say("an earlier health check is still at work")
        else:
            asyncio.run(self._run(settings, node))

    def status(self) -> int:
        """The exit status. Only a Prolog fails: Slurm would answer a failed Epilog with a drain that nobody lifts."""
        if self._name != "prolog" or not self.refuses:
            return 0
        traces.leave(self._socket, traces.REFUSED)
        return 1

    async def _run(self, settings: HookSettings, name: str) -> None:
        options = settings.slurm or SlurmOptions()
        with contextlib.closing(Host()) as host:
            controller, capped = SlurmController(host, name or settings.node, options), None
            if self._name == "epilog" and job_status() == NODE_AT_FAULT and not settings.observing:
                with _saying_errors():
                    capped = await requeues.requeue_below(controller, JOB_ID, options.max_requeues)
            judgement = await self._judge(settings)
            if judgement.verdict and not name:  # `serve --node` may have named it
                controller = controller.for_node(judgement.verdict.node)
            if self._name == "prolog" and judgement.starting:
                with _saying_errors():
                    judgement = await self._wait_for_start(settings, controller) or judgement
            with _saying_errors():
                await self._drain_or_resume(settings, controller, judgement)
            if judgement.assessment.trouble:
                say(judgement.assessment.trouble)
            if self.refuses:
                say(self._reason(settings, judgement).removeprefix(ownership.PREFIX))
            if capped:
                is_bad = self.refuses and not self._reason(settings, judgement).startswith(drains.HELD_FOR)
                with _saying_errors():
                    say(await requeues.decide_at_cap(controller, capped, node_is_bad=is_bad))

    async def _judge(self, settings: HookSettings) -> Judgement:
        judgement = await judge(self._name, settings, self._reply, self.deadline)
        self._reply = None
        if judgement.verdict:
            self.refuses = bool(self._reason(settings, judgement))
        return judgement

    def _reason(self, settings: HookSettings, judgement: Judgement, verdict: Verdict | None = None) -> str:
        """The reason for a drain, which is empty if the node may take work."""
        verdict, overdue = verdict or judgement.verdict, judgement.assessment.overdue
        counted = bool(self._name == "prolog" and judgement.by_agent and settings.slurm)
        reason = drains.drain_reason(verdict, settings.deep_checks, counted=counted) if verdict else ""
        # An overdue check keeps this job out. It is no fault yet, so the other hooks leave the node as it is.
        if overdue and self._name == "prolog" and reason in ("", drains.STARTING):
            return f"{ownership.PREFIX} {overdue}"
        return reason

    async def _wait_for_start(self, settings: HookSettings, controller: SlurmController) -> Judgement | None:
        """Under power saving, the job that woke the node waits for it, for as long as Slurm lets a Prolog run."""
        config, judgement = await controller.config(), None
        if not state.saves_power(config):
            return None
        limit = state.number_in(config, state.prolog_limit_key(config)) or LONGEST_WAIT
        self.deadline = max(self.deadline, self._began + min(limit, LONGEST_WAIT) - SPARE)
        while seconds_until(self.deadline) > SPARE and (not judgement or judgement.starting):
            await asyncio.sleep(ASK_EVERY)
            judgement = await self._judge(settings)
        return judgement

    async def _drain_or_resume(self, settings: HookSettings, controller: SlurmController, judgement: Judgement) -> None:
        assessment, verdict, reason = judgement.assessment, judgement.verdict, self._reason(settings, judgement)
        if not verdict:
            return
        kept = bool(judgement.by_agent and settings.slurm)  # the agent words, marks and lifts the drain
        if kept:
            traces.erase(self._socket, traces.DRAINED)
        elif reason:
            traces.leave(self._socket, traces.DRAINED)
        sure = settings.observing or not (assessment.trouble or assessment.overdue)
        lifts = self._name == "healthcheck" and sure and not kept
        if not (lifts or (reason and not settings.observing)):
            return
        had_drain = traces.time_of(self._socket, traces.OUR_DRAIN)
        node = ownership.adopt_by_traces(await controller.node(), self._socket)
        if lifts and reason and self._socket and not node.has("allocated", "mixed", "completing"):
            gate.Gate([self._socket]).ask(["nojobs"], 2)  # or a hold would wait for ever for an Epilog that was missed
        if drains.has_agent_fault(verdict, drains.INHERITED) and had_drain and not (node.out or settings.observing):
            reason = self._reason(settings, judgement, clear_inherited(settings, verdict, self.deadline))
            self.refuses = bool(reason)
        if settings.observing:
            step = drains.lift(node)
        elif self._hands_off(node, kept, judgement.by_agent):
            step = DrainStep("", drains.restore_drain(node))
        else:
            reason = reason.removesuffix(drains.MARK) if kept else reason
            step = drains.decide(node, reason, refusing_job=self._name == "prolog")
        if step.changes:
            await controller.update(*step.changes)
        ownership.remember(self._socket, step.leaves_our_drain(node))
        if not reason and not node.rebooting:
            traces.erase(self._socket, traces.DRAINED)

    def _hands_off(self, node: SlurmNode, kept: bool, answered: bool) -> bool:
        """Whether to leave a drain alone. Only an agent that was there knows of its fault, and of any repair."""
        if kept:
            return node.out
        return drains.is_marked(node) and not (answered and self._drained_in_this_boot(node))

    def _drained_in_this_boot(self, node: SlurmNode) -> bool:
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return node.since > booted and bool(traces.time_of(self._socket, traces.DRAINED))

    def _lock(self) -> bool:
        """Takes a lock until we exit, if it is free. Slurm starts a health check whether or not the last has ended."""
        try:
            fcntl.flock(traces.open_file(self._socket, traces.BUSY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True


@contextlib.contextmanager
def _saying_errors() -> Iterator[None]:
    try:
        yield
    except SlurmError as trouble:
        say(str(trouble))


def say(sentence: str) -> None:
    gate.say(one_line(sentence, 1000))

"""Drives `fleet test`: has the nodes tested a few at a time, compares them, and has the suspects tested again."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from nodevet.api.fleet_tests import MAX_STARTS, FleetNorms, RunBegun, RunName, RunRequest, RunState, RunStep
from nodevet.api.hub_client import HubClient
from nodevet.api.node_count import NodeCount
from nodevet.config.hosts import fold
from nodevet.errors import BadInput, NoAnswer, NotPermitted
from nodevet.model import ActiveTestProgress, ActiveTestReport, Norm, one_line
from nodevet.policy import peer_review

PAUSE, PAUSE_FOR_EACH = 0.2, 0.0002  # seconds between steps, and more for each node that is under way
END_WITHIN = 5.0  # seconds; after that, the run's lease ends it
T = TypeVar("T")


class FleetTestRun:
    def __init__(
        self,
        client: HubClient,
        request: RunRequest,
        at_once: NodeCount | None,
        patience: float,
        on_progress: Callable[[ActiveTestProgress], object],
    ) -> None:
        """`patience` is the seconds for which the hub may be away."""
        self._client = client
        self._request = request
        self._at_once = at_once
        self._patience = patience
        self._on_progress = on_progress
        self._shown: ActiveTestProgress | None = None
        self._lost = ""  # why the hub is of no more use

    def run(self) -> ActiveTestReport:
        """Returns one report of all nodes. However it ends, it cancels what is still ordered."""
        begun = self._client.post("tests/begin", self._request, RunBegun)
        try:
            return self._test(begun)
        finally:
            with contextlib.suppress(NoAnswer, NotPermitted):
                self._client.post("tests/end", RunName(begun.run), RunState, END_WITHIN)

    def _test(self, begun: RunBegun) -> ActiveTestReport:
        checks, size = self._request.checks, len(begun.nodes)
        limit = self._at_once.of(size) if self._at_once else size
        first = self._run_round(RunStep(run=begun.run), dict.fromkeys(begun.nodes, checks), limit)
        norms = self._fetch_norms()
        reports = {name: peer_review.review(first.pop(name), norms) for name in begun.nodes}
        doubted = {}
        for name, report in reports.items():
            if disputed := peer_review.find_disputed(report, norms):
                # Alone, a test would get more of a burn-in's time, and so give numbers that don't compare.
                whole = self._request.seconds and not peer_review.find_failed(report)
                doubted[name] = checks if whole else disputed
        for name, again in self._run_round(RunStep(run=begun.run, round=2), doubted, limit).items():
            reports[name] = peer_review.merge(reports[name], again, norms)
        whole_fleet = ActiveTestReport.of_all([peer_review.list_unconfirmed(report) for report in reports.values()])
        return peer_review.note_missing_peers(whole_fleet, norms)

    def _run_round(
        self, step: RunStep, checks: Mapping[str, tuple[str, ...]], limit: int
    ) -> dict[str, ActiveTestReport]:
        """Has each node run its tests, at most `limit` at a time. Each gets a report, if only of why it ran none."""
        waiting = deque(checks)
        reports: dict[str, ActiveTestReport] = {}
        running: dict[str, ActiveTestProgress | None] = {}
        while waiting or running or step.drop:
            start = [waiting.popleft() for _ in range(min(len(waiting), limit - len(running), MAX_STARTS))]
            running |= dict.fromkeys(start)
            step = replace(step, start={name: checks[name] for name in start})
            if not (state := self._ask(partial(self._client.post, "tests/step", step, RunState))):
                return reports | {name: peer_review.not_tested(name, self._lost) for name in (*running, *waiting)}
            for name in running:
                if not (node := state.nodes.get(name)):
                    reports[name] = peer_review.not_tested(name, "the hub has lost the order")
                elif node.report or node.problem:
                    reports[name] = node.report or peer_review.not_tested(name, node.problem)
                else:
                    running[name] = node.progress
            step = replace(step, drop=tuple(name for name in running if name in reports))
            running = {name: progress for name, progress in running.items() if name not in reports}
            self._show(sum_progress(running, len(reports), len(checks), limit, again=step.round > 1))
            if not step.drop:
                time.sleep(PAUSE + PAUSE_FOR_EACH * len(running))
        return reports

    def _fetch_norms(self) -> Mapping[str, Norm] | None:
        answer = self._ask(partial(self._client.get, "tests/norms", FleetNorms))
        return answer.norms if answer else None

    def _ask(self, call: Callable[[], T]) -> T | None:
        """Makes a call, again and again while the hub is away. Returns None once the hub is given up."""
        began = time.monotonic()
        while not self._lost:
            try:
                return call()
            except (BadInput, NotPermitted) as error:
                self._lost = one_line(str(error))
            except NoAnswer as error:
                if time.monotonic() - began >= self._patience:
                    self._lost = one_line(str(error))
                else:
                    self._show(ActiveTestProgress(doing="the hub does not answer"))
                    time.sleep(PAUSE)
        return None

    def _show(self, progress: ActiveTestProgress | None) -> None:
        if progress and progress != self._shown:
            self._shown = progress
            self._on_progress(progress)


def sum_progress(
    running: Mapping[str, ActiveTestProgress | None], ended: int, size: int, limit: int, *, again: bool
) -> ActiveTestProgress | None:
    """The progress of a round, from that of its nodes. It is None while none of them has told any."""
    told = {name: progress for name, progress in running.items() if progress and progress.doing}
    working = [progress for progress in told.values() if progress.step and progress.planned]
    held_up = _describe_waiting({name: progress.doing for name, progress in told.items() if not progress.step})
    planned = max((progress.planned for progress in working), default=0.0) * math.ceil(size / limit)
    if not working:
        return ActiveTestProgress(doing=held_up) if held_up else None
    doing = f"{ended} of {size} {'suspects tested again' if again else 'nodes tested'}"
    return ActiveTestProgress(
        doing=f"{doing}; waiting: {held_up}" if held_up else doing,
        done=planned * (ended + sum(each.done / each.planned for each in working)) / size,
        step=planned * sum(each.step / each.planned for each in working) / size,
        planned=planned,
    )


def _describe_waiting(reasons: Mapping[str, str]) -> str:
    if not reasons:
        return ""
    names = [name for name, reason in reasons.items() if reason == next(iter(reasons.values()))]
    others = f", and {len(reasons) - len(names)} more nodes wait" if len(reasons) > len(names) else ""
    return f"{one_line(fold(names), 100)}: {next(iter(reasons.values()))}{others}"

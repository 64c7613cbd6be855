"""The runs of `fleet test`, and what each has ordered of its nodes.

The command paces a run, and renews its lease. An order lasts only as long as its run, so no node is tested for a
command that has gone.
"""

import secrets
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from nodevet.api.fleet_tests import MAX_STARTS, RUN_LEASE, NodeTestState, RunBegun, RunRequest, RunState, RunStep
from nodevet.api.wire import from_json
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.hub import history, status
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.storage import RecordTable, Transaction, View
from nodevet.model import ActiveTestProgress, ActiveTestReport, one_line

LEASE = timedelta(seconds=RUN_LEASE)
LONGEST = 30 * 86400  # seconds of a burn-in
MAX_CHECKS, MAX_NAME = 64, 256
REPORTS_AT_ONCE = 50  # in one answer
LEAST_PATIENCE = 10.0  # seconds for a node to answer, or to come back; more if `silent_after` is


class FleetRun(Struct, frozen=True, kw_only=True):
    by: str
    reason: str
    seconds: float  # of a burn-in
    round: int = 1
    round_began: datetime
    until: datetime


class OrderedTest(Struct, frozen=True, kw_only=True):
    run: str
    round: int
    checks: tuple[str, ...]
    given: datetime
    progress: ActiveTestProgress | None = None  # None until the agent has taken the order
    report: bytes = b""  # as `pack_report` makes it
    problem: str = ""

    @property
    def id(self) -> str:
        return f"{self.run}.{self.round}"

    @property
    def has_ended(self) -> bool:
        return bool(self.report or self.problem)


RUNS = RecordTable("runs", FleetRun)  # by id
ORDERED_TESTS = RecordTable("ordered-tests", OrderedTest)  # by node


def begin(tx: Transaction, request: RunRequest, by: str) -> RunBegun:
    if not 0 <= request.seconds <= LONGEST:
        raise BadInput("a burn-in may last up to 30 days")
    _check_names(request.checks)
    if not (names := status.select(tx, request.hosts)):
        raise BadInput("the hub knows no node yet; give the agents a [fleet] table")
    run, reason = secrets.token_hex(8), one_line(request.reason)
    tx[RUNS][run] = FleetRun(by=by, reason=reason, seconds=request.seconds, round_began=tx.now, until=tx.now + LEASE)
    said = one_line(" ".join(("test", *request.checks)))
    history.record_action(tx, "", "fleet-test", f"{said} on {fold(names)}", by, reason)
    return RunBegun(run=run, nodes=tuple(names))


def take_step(tx: Transaction, step: RunStep, silent_after: float) -> dict[str, OrderedTest]:
    """Carries out a command's step, and returns the orders of its round by node."""
    if not (run := tx[RUNS].get(step.run)):
        raise BadInput("the hub has ended this run of the tests, as it had not heard from the command")
    if len(step.start) > MAX_STARTS:
        raise BadInput(f"a step may start at most {MAX_STARTS} nodes")
    if step.round != run.round:
        run = replace(run, round=step.round, round_began=tx.now)
    tx[RUNS][step.run] = run if run.until > tx.now + LEASE * 0.9 else replace(run, until=tx.now + LEASE)
    tests, dropped, refused = tx[ORDERED_TESTS], set(step.drop), {}
    for name, test in tests.copy().items():
        if test.run == step.run and (test.round != step.round or name in dropped):
            del tests[name]
    for name, checks in step.start.items():
        _check_names(checks)
        ordered = OrderedTest(run=step.run, round=step.round, checks=checks, given=tx.now)
        if (earlier := tests.get(name)) and earlier.run == step.run:
            continue
        if problem := _find_obstacle(tx, name):
            refused[name] = replace(ordered, problem=problem)
        else:
            tests[name] = ordered
    own = {name: test for name, test in tests.copy().items() if test.run == step.run}
    nodes = tx[NODES]
    for name, test in own.items():
        if not test.has_ended and (problem := _find_loss(test, nodes.get(name), tx.now, silent_after)):
            tests[name] = own[name] = replace(test, problem=problem)
    return own | refused


def end(tx: Transaction, run: str) -> None:
    """Removes a run and its orders. The agents that still work on one are then told to stop."""
    del tx[RUNS][run]
    for name, test in tx[ORDERED_TESTS].copy().items():
        if test.run == run:
            del tx[ORDERED_TESTS][name]


def end_abandoned(tx: Transaction) -> None:
    for name, run in tx[RUNS].copy().items():
        if run.until <= tx.now:
            end(tx, name)


def find_wanted(view: View, name: str, now: datetime) -> tuple[OrderedTest, FleetRun] | None:
    """The order that this node should be working on, with its run."""
    test = view[ORDERED_TESTS].get(name)
    run = view[RUNS].get(test.run) if test else None
    return (test, run) if test and run and not test.has_ended and run.until > now else None


def record_state(
    tx: Transaction, name: str, order: str, progress: ActiveTestProgress | None, report: bytes, problem: str
) -> None:
    """Stores what a node says of its order. What it says of any other is ignored."""
    if (test := tx[ORDERED_TESTS].get(name)) and test.id == order and not test.has_ended:
        tx[ORDERED_TESTS][name] = replace(test, progress=progress, report=report, problem=one_line(problem))


def record_refusal(tx: Transaction, name: str, order: str, problem: str) -> None:
    """Takes a node's `done`. For an order to test, that comes only from an agent that doesn't know the verb."""
    record_state(tx, name, order, None, b"", f"{problem or 'the agent refused the order'}; upgrade nodevet on the node")


def pack_report(report: ActiveTestReport) -> bytes:
    return zlib.compress(msgspec.json.encode(report))


def describe(tests: Mapping[str, OrderedTest]) -> RunState:
    """The answer to a step. The reports that don't fit into it come with later ones."""
    reported = [name for name, test in tests.items() if test.report][:REPORTS_AT_ONCE]
    reports = {name: from_json(zlib.decompress(tests[name].report), ActiveTestReport) for name in reported}
    return RunState(
        nodes={
            name: NodeTestState(progress=test.progress, report=reports.get(name), problem=test.problem)
            for name, test in tests.items()
        }
    )


def _check_names(checks: Sequence[str]) -> None:
    if len(checks) > MAX_CHECKS or not all(0 < len(name) <= MAX_NAME and name.isprintable() for name in checks):
        raise BadInput(f"name at most {MAX_CHECKS} tests, each in 1 to {MAX_NAME} printable characters")


def _find_obstacle(tx: Transaction, name: str) -> str | None:
    """Why the node can't be given an order now."""
    if not (node := tx[NODES].get(name)):
        return "the hub has forgotten the node"
    if node.silent:
        return "the node is silent"
    if node.name_clash:
        return "several agents report under the node's name"
    if (other := tx[ORDERED_TESTS].get(name)) and (run := tx[RUNS].get(other.run)):
        return f"another `fleet test`, by {run.by}, is testing the node"
    return None


def _find_loss(test: OrderedTest, node: NodeRecord | None, now: datetime, silent_after: float) -> str | None:
    """Why it is of no use to wait any longer for the node's report."""
    patience = timedelta(seconds=max(silent_after, LEAST_PATIENCE))
    if not node:
        return "the hub has forgotten the node"
    if not test.progress and node.silent:
        return "the node is silent"
    if not test.progress and now - test.given > 2 * patience:
        return "the node did not answer the order; its hub may be too old to pass it on"
    if node.silent and now - node.since > timedelta(seconds=silent_after) + patience:
        return "the node fell silent during its tests"
    return None

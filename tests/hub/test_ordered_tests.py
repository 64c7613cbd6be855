"""The hub's side of `fleet test`, and its permits for testing idle nodes."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from agents import until
from guards import Commands
from hubs import ask, fault, measured, metric
from msgspec.structs import replace

from nodevet.api.fleet_tests import RunBegun, RunRequest, RunState, RunStep
from nodevet.api.protobuf import to_message
from nodevet.api.v1 import agent_pb2, hub_pb2
from nodevet.errors import BadInput
from nodevet.hub import idle_tests, nodes, notices, ordered_tests, status
from nodevet.hub.records import CONNECTIONS, NodeConnection, NodeRecord, NodeReport
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import Transaction, View
from nodevet.model import (
    ActiveTestProgress,
    ActiveTestReport,
    Granted,
    Hold,
    HoldKind,
    Maintenance,
    Outcome,
    Problem,
    State,
    Verdict,
)

START = datetime(2027, 1, 1, tzinfo=UTC)


def held(**fields):
    return [Hold(kind=HoldKind.TEST, until=datetime.now(UTC) + timedelta(minutes=10), **fields)]


def next_order(node):
    until(lambda: node.ask() and node.orders, "an order")
    return node.orders.pop(0)


class Timeline:
    """A hub's records, with a clock that a test sets."""

    def __init__(self, *names):
        self.view = View()
        for name in names:
            self.at(0, self._enrol, name)

    def at(self, second, step, *args):
        tx = Transaction(self.view, {}, None, START + timedelta(seconds=second))
        result = step(tx, *args)
        idle_tests.follow_holds(tx)
        self.view.apply(tx.changes)
        return result

    def _enrol(self, tx, name):
        tx[CONNECTIONS][name] = NodeConnection()
        nodes.apply_report(tx, name, NodeReport(verdict=Verdict(node=name, state=State.HEALTHY)))

    def begin(self):
        return self.at(0, ordered_tests.begin, RunRequest(hosts="@all"), "ops").run

    def problems(self, second, run, *start):
        step = RunStep(run=run, start=dict.fromkeys(start, ()))
        return {name: test.problem for name, test in self.at(second, ordered_tests.take_step, step, 20).items()}


def test_no_node_keeps_the_command_waiting_for_ever():
    hub = Timeline("away", "deaf", "dies", "slow")
    hub.at(0, nodes.mark_silent, "away", "20s", START)
    problems = hub.problems(0, run := hub.begin(), "away", "deaf", "dies", "slow")
    assert problems == {"away": "the node is silent", "deaf": "", "dies": "", "slow": ""}
    assert not ordered_tests.find_wanted(hub.view, "away", START)
    for name in ("dies", "slow"):
        hub.at(1, ordered_tests.record_state, name, f"{run}.1", ActiveTestProgress(doing="gemm"), b"", "")
    hub.at(30, nodes.mark_silent, "dies", "20s", START + timedelta(seconds=10))
    assert not any(hub.problems(39, run).values())  # it may still come back
    problems = hub.problems(51, run)
    assert ("did not answer" in problems["deaf"], "fell silent" in problems["dies"]) == (True, True)
    assert hub.problems(100_000, run)["slow"] == ""


def test_orders_end_with_a_command_that_was_killed():
    hub = Timeline("gpu1")
    hub.problems(0, run := hub.begin(), "gpu1")
    hub.at(1, ordered_tests.record_state, "gpu1", f"{run}.1", ActiveTestProgress(doing="gemm"), b"", "")
    hub.problems(100, run)
    assert ordered_tests.find_wanted(hub.view, "gpu1", START + timedelta(seconds=219))
    assert not ordered_tests.find_wanted(hub.view, "gpu1", START + timedelta(seconds=220))
    hub.at(220, ordered_tests.end_abandoned)
    assert not hub.view[ordered_tests.ORDERED_TESTS]
    with pytest.raises(BadInput, match="has ended this run"):
        hub.problems(221, run)


def test_a_permit_is_freed_if_no_hold_comes_or_the_node_falls_silent():
    hub, options = Timeline("a", "b"), HubOptions()

    def granted(second, name):
        return isinstance(hub.at(second, idle_tests.request_permit, name, options), Granted)

    assert [granted(0, "a"), granted(29, "b"), granted(30, "b")] == [True, False, True]
    hub.at(31, nodes.apply_report, "b", NodeReport(verdict=Verdict(node="b", state=State.HEALTHY, holds=held())))
    assert not granted(5000, "a")
    hub.at(5001, nodes.mark_silent, "b", "60s", START + timedelta(seconds=4941))
    assert granted(5002, "a")


def test_permits_for_tests_have_a_limit_of_their_own(lite_hub):
    hub = lite_hub.start(per_hour=1)
    first, second, broken = hub.node("gpu1"), hub.node("gpu2"), hub.node("gpu3", faults=[fault()])
    assert first.permit("test") == broken.permit("reboot") == ""
    first.tell(holds=held(admits_jobs=True))
    assert "limit of 1 idle nodes" in second.permit("test")
    shown = hub.status()
    assert (shown.brake.this_hour, len(shown.brake.permits), shown.being_tested) == (1, 1, "gpu1")
    assert metric(hub, 'permits{action="test"}') == 1
    first.tell()
    hub.command("pause")
    assert "paused" in second.permit("test")
    hub.command("resume")
    assert second.permit("test") == ""


def test_a_node_under_test_is_shown_so_and_notifies_nobody():
    verdict = Verdict(node="gpu1", state=State.PENDING, holds=tuple(held(reason="a private note")))
    node = NodeRecord(verdict=verdict, since=START, maintenance=Maintenance(START))  # which ended long ago
    assert status.main_cause(node, START) == ("testing", "held for a test")
    assert status.public_node(replace(node, maintenance=None)).verdict.holds[0].reason == ""
    assert not notices.open_topics({"gpu1": node}, {}, {}, START + timedelta(days=1), 600).nodes


def test_an_old_agent_is_untested_and_refuses_to_verify(lite_hub, tmp_path):
    old = lite_hub.start().node("gpu1")
    with Commands(tmp_path) as commands:
        command = commands.start("fleet", "test", "gpu1", "--json", "--endpoint", lite_hub.socket)
        old.refuse(next_order(old))
        assert command.status() == 3
        (untested,) = json.loads(command.stdout)["untested"]
    assert (untested["node"], "too old" in untested["reason"]) == ("gpu1", True)
    lite_hub.command("clear", hosts="gpu1", all=True, verify=True, wait=0)
    assert next_order(old).verb == "clear-verify"
    with pytest.raises(BadInput, match="not both"):
        lite_hub.command("clear", hosts="gpu1", all=True, verify=True, forget=True)


def test_a_report_is_only_about_its_node_and_bad_requests_are_refused(lite_hub):
    node, other = lite_hub.start().node("gpu1"), lite_hub.node("gpu2")
    run = lite_hub.client.post("tests/begin", RunRequest(hosts="@all"), RunBegun).run
    step = RunStep(run=run, start={"gpu1": ("bench",)})
    lite_hub.client.post("tests/step", step, RunState)
    order = next_order(node)
    other.ask(test=hub_pb2.OrderedTestState(order=order.id))
    assert (cancel := next_order(other)).verb == "cancel-test"
    assert cancel.words == [order.id]

    blame = Problem(node="gpu2", check="bench", subject="node", outcome=Outcome.FAIL, code="x", message="\x1b[2Jbad")
    sent = ActiveTestReport(
        nodes=("gpu2",), problems=(blame,), measurements=(measured(1, node="gpu2"), measured(1e308))
    )
    node.ask(test=hub_pb2.OrderedTestState(order=order.id, report=to_message(sent, agent_pb2.ActiveTestReport)))
    report = lite_hub.client.post("tests/step", step, RunState).nodes["gpu1"].report
    assert {*report.nodes, *(each.node for each in (*report.problems, *report.measurements))} == {"gpu1"}
    assert (report.problems[0].message, "could not take 1 part" in report.untested[0].reason) == ("bad", True)
    assert node.ask() and not node.orders  # the same step again starts nothing

    for body, error in (
        ({"hosts": "gpu3"}, "no node named gpu3"),
        ({"hosts": "gpu1", "seconds": -1}, "up to 30 days"),
        ({"hosts": "gpu1", "checks": ["a\n"]}, "printable"),
    ):
        code, _, text = ask(lite_hub, "/api/v1/tests/begin", json.dumps(body))
        assert (code, error in text) == (400, True)
    assert "above 0" in lite_hub.cli("test", "gpu1", "--at-once", "0").stderr

"""What `fleet status` says of groups, silent and capped nodes, and incidents."""

import shlex
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from hubs import fault
from msgspec.structs import replace

from nodevet.cli.fleet import fleet
from nodevet.cli.fleet_status import show_status
from nodevet.cli.output import when
from nodevet.config.hosts import fold
from nodevet.hub import status
from nodevet.hub.cause_groups import common_message
from nodevet.hub.records import INCIDENTS, NODES, Incident, NodeRecord, cause_of
from nodevet.hub.settings import HubOptions
from nodevet.hub.storage import View
from nodevet.model import CheckResult, Fault, Gpu, Maintenance, Outcome, Remedy, Severity, State, Verdict

NOW = datetime(2026, 3, 2, 12, tzinfo=UTC)


class Fleet:
    """A hub's records, with no hub."""

    trouble, history_lost = "", None

    def __init__(self):
        self.view, self.listeners = View(), []

    def now(self):
        return NOW

    def put(self, name, *faults, state=None, record=None, **more):
        faults = tuple(make_fault(**each) for each in faults)
        state = State(state or ("unhealthy" if faults else "healthy"))
        remedy = faults[0].remedy if faults else Remedy.NONE
        verdict = Verdict(node=name, state=state, faults=faults, remedy=remedy, **more)
        self.apply({NODES: {name: NodeRecord(verdict=verdict, since=NOW, **record or {})}})

    def apply(self, changes):
        self.view.apply(changes)
        for listener in self.listeners:
            listener(changes)

    def open_incident(self, cause="", **more):
        nodes, first = self.view[NODES], NOW - timedelta(hours=1)
        cause = cause or cause_of(next(iter(nodes.values())).verdict.faults[0])
        incident = Incident(id=7, cause=cause, message="", opened=NOW, first=first, last=NOW, nodes=(*nodes,), **more)
        self.apply({INCIDENTS: {"7": incident}})

    def status(self, names=None, **options):
        return status.summary(self, self.view, HubOptions(), names, **options)


def make_fault(ago, severity, remedy, **fields):
    return Fault(since=NOW - timedelta(seconds=ago), severity=Severity(severity), remedy=Remedy(remedy), **fields)


@pytest.fixture
def made_up():
    return Fleet()


@pytest.mark.parametrize(
    ("messages", "common"),
    [
        (["GPU 3 fell off the bus"], "GPU 3 fell off the bus"),
        (["GPU 3 fell off the bus", "GPU 5 fell off the bus"], "GPU ... fell off the bus"),
        (["/a has 3 GiB free, needs 9", "/a has 1 MiB free, needs 9"], "/a has ... free, needs 9"),
        (["waiting for a to report", "waiting for a, b to report"], "waiting for ... to report"),
        (["a b", "a b a b"], "a b ..."),
        (["new firmware", "new fans"], "differs from node to node"),
        (["", "OPS-1"], "differs from node to node"),
    ],
)
def test_a_common_message(messages, common):
    assert common_message(messages) == common


@pytest.mark.parametrize("observed", [False, True])
def test_a_group_says_only_what_is_true_of_all(made_up, capsys, observed):
    more = {"state": "degraded", "would_be": State.UNHEALTHY} if observed else {}
    for number in range(5):
        message, remedy = f"GPU {number % 4} has failed", "reboot" if number % 4 else "replace"
        made_up.put(f"n{number}", fault(message=message, remedy=remedy, ago=60 * number, observed=observed), **more)
    answer = made_up.status()
    (cause,) = answer.would_drain_causes if observed else answer.causes
    assert (cause.message, cause.remedy, cause.remedies) == ("GPU ... has failed", "none", ("reboot", "replace"))
    assert (cause.since, cause.latest) == (NOW - timedelta(minutes=4), NOW)
    show_status(answer)
    shown = capsys.readouterr().out
    assert f"GPU ... has failed (remedies differ: reboot, replace), the first since {when(cause.since)}" in shown
    assert "- n[0,4]: GPU 0 has failed (remedy: replace)" in shown and "- and 1 more" in shown
    assert made_up.status(["n3"]).causes[0].message == "GPU 3 has failed"


def test_maintenance_with_different_reasons(made_up):
    for name, reason in (("a", "firmware"), ("b", "fans")):
        work = Maintenance(NOW + timedelta(hours=1), "ops", reason)
        made_up.put(name, fault(severity="warning"), state="pending", record={"maintenance": work})
    (cause,) = made_up.status().causes
    assert (cause.message, cause.remedy) == ("differs from node to node", "none")
    assert [(each.hosts, each.message) for each in cause.variants] == [("a", "firmware"), ("b", "fans")]
    assert "firmware" not in repr(made_up.status(guest=True))


def test_a_long_host_list_hides_no_message(made_up, capsys):
    for name in (names := [f"n{number}" for number in range(0, 2000, 2)]):
        made_up.put(name, fault())
    show_status(made_up.status())
    shown = capsys.readouterr().out
    assert "xid-79! (remedy: reboot)" in shown and f"unhealthy, xid-79: {fold(names)}\n" in shown


@pytest.mark.parametrize("why", ["silent", "unconfirmed"])
def test_nothing_of_a_node_that_is_not_heard_looks_healthy(made_up, why):
    gpus = tuple(Gpu(f"gpu:{state}", State(state)) for state in ("healthy", "degraded", "unhealthy"))
    checks = CheckResult("a", Outcome.PASS, message="all is well"), CheckResult("b", Outcome.FAIL)
    made_up.put("n", gpus=gpus, checks=checks, record={why: True})
    shown = status.node_status(made_up.view[NODES]["n"])
    assert [gpu.state for gpu in shown.gpus] == ["pending", "pending", "unhealthy"]
    assert [check.outcome for check in shown.checks] == ["unknown", "fail"] and "all is well" not in repr(shown)


def test_capped_nodes_are_no_mere_warning(made_up, capsys):
    warning, capped = fault("hot", severity="warning"), {"state": "degraded", "would_be": State.UNHEALTHY}
    made_up.put("n1", fault("bad", check="site"))
    made_up.put("n2", warning, fault("bad", check="site", capped=True, ago=60), **capped)
    made_up.put("n3", fault("bad", check="site", severity="warning"), state="degraded")
    made_up.put("n4", state="pending")
    made_up.put("n5", fault("bad", check="site", capped=True), **capped, record={"silent": True})
    made_up.open_incident(capped=("n2",), disruptive=False)
    answer = made_up.status()
    assert (answer.capped, answer.would_drain, answer.incidents[0].capped) == ("n2", "", "n2")
    assert [each.hosts for each in answer.causes] == ["n5", "n1", "n2", "n4", "n3"]
    show_status(replace(answer, nodes=(status.node_status(made_up.view[NODES]["n2"]),)))
    shown = " ".join(capsys.readouterr().out.split())
    assert f"capped 1 site bad n2: bad! (remedy: reboot), since {when(NOW - timedelta(minutes=1))}" in shown
    assert f"Incident 7, since {when(NOW - timedelta(hours=1))}" in shown
    assert "n2 is degraded (capped)" in shown and "observe" not in shown and "2 degraded (1 of them capped)" in shown
    assert "Capped nodes stay in service until: nodevet fleet agree 7" in shown


@pytest.mark.parametrize(
    ("fields", "only", "words"),
    [
        ({}, ("kernel", "xid-79", ""), ("xid-79",)),
        ({"check": "site", "subject": "node", "code": "bad"}, ("site", "bad", ""), ("site", "bad")),
        ({"check": "-x", "subject": "mount:/a  b'$(c)", "code": "full"}, None, ("-x", "mount:/a  b'$(c)", "full")),
    ],
)
def test_an_incidents_commands_are_ready_to_paste(made_up, capsys, fields, only, words):
    made_up.put("n1", fault(**fields))
    made_up.open_incident()
    show_status(made_up.status(), ["--endpoint", "/run/my hub.sock"])
    parsed = {}
    for line in capsys.readouterr().out.splitlines():
        if command := line.partition(": nodevet fleet ")[2]:
            verb, *arguments = shlex.split(command)
            parsed[verb] = SimpleNamespace(**fleet.commands[verb].make_context(verb, arguments).params)
    agree, silence, clear = parsed.values()
    assert (agree.incident, silence.hosts, clear.matching) == (7, "@incident-7", words)
    assert (silence.check, silence.code, silence.subject) == (only or (words[0], words[2], words[1]))
    assert {each.endpoint.path for each in parsed.values()} == {"/run/my hub.sock"}


def test_silent_nodes_have_no_check_to_silence(made_up):
    made_up.put("n1", record={"silent": True})
    made_up.open_incident("silent", disruptive=False)
    assert [each.command.split()[2] for each in made_up.status().incidents[0].commands] == ["maintenance", "forget"]


def test_the_summary_of_all_follows_each_change(made_up):
    """It reads an index, while the summary of named nodes reads their records."""
    work = Maintenance(NOW + timedelta(hours=1), admits_jobs=True)
    made_up.put("other")
    for change in (
        {"reload_error": "typo"},
        {"would_be": State.PENDING},
        {"record": {"maintenance": work}},
        {"record": {"name_clash": "two"}},
        {"record": {"silent": True}},
        {"state": "pending"},
    ):
        plain = made_up.status()
        made_up.put("n", **change)
        assert made_up.status() == made_up.status(["n", "other"]) != plain
        made_up.put("n")
        assert made_up.status() == made_up.status(["n", "other"])
    made_up.put("n", fault())
    assert made_up.status().causes
    made_up.apply({NODES: {"n": None}})
    assert made_up.status() == made_up.status(["other"])


def test_one_node_is_shown_in_full(lite_hub):
    faults = [fault(message="GPU 3 is gone", ago=3600), fault("full", check="disk", severity="warning")]
    lite_hub.start().node("gpu1", faults=faults)
    shown = lite_hub.cli("status", "--node", "gpu1").stdout.splitlines()
    since = when(lite_hub.status().nodes[0].faults[0].since)
    assert shown[0] == f"gpu1 is unhealthy, since {since}: GPU 3 is gone"
    assert shown[2].startswith("  Fault disk gpu:0000:3b:00 full (warning): full!")

"""What an incident says: since when, its message, and what its nodes share."""

from datetime import UTC, datetime, timedelta

import pytest
from hubs import fault

from nodevet.api.fleet import CLIQUE, DRIVER
from nodevet.hub.cause_groups import common_message
from nodevet.hub.in_common import find_in_common
from nodevet.hub.records import NodeRecord
from nodevet.model import Fault, Remedy, State, Verdict
from nodevet.notify.notice import Kind, TopicDetails
from nodevet.notify.topics import OpenTopics, compare

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("label", "code", "affected", "same", "different", "told"),
    [
        (DRIVER, "xid-119", 3, 92, 5, False),
        (DRIVER, "xid-119", 3, 50, 50, False),  # one time in eight, by chance
        (DRIVER, "xid-119", 20, 40, 60, True),
        (DRIVER, "xid-119", 90, 9, 1, False),
        (DRIVER, "xid-119", 3, 2, 95, True),
        (DRIVER, "xid-119", 3, 0, 0, False),
        (DRIVER, "script-failed", 3, 0, 95, False),
        (DRIVER, "mount-hung", 3, 0, 95, False),
        (CLIQUE, "mount-hung", 3, 15, 180, True),
        (CLIQUE, "xid-145", 3, 15, 0, False),
    ],
)
def test_they_share_only_what_sets_them_apart(label, code, affected, same, different, told):
    labels = [{label: "a"}] * (affected + same) + [{label: "b"}] * different + [{}] * 500
    verdict = Verdict(node="", state=State.HEALTHY)
    nodes = {str(n): NodeRecord(verdict=verdict, since=NOON, labels=each) for n, each in enumerate(labels)}
    found = Fault(since=NOON, **{key: value for key, value in fault(code).items() if key != "ago"})
    assert bool(find_in_common(code, [found], [*nodes][:affected], nodes, {})) == told


def test_it_begins_with_the_fault_and_names_no_one_gpu(lite_hub):
    hub = lite_hub.start(silent_after="1h")
    for n in range(3):
        message = f"GPU 0000:3{n}:00: fell off the bus"
        hub.node(f"gpu{n}", faults=[fault(message=message, ago=7200 - n)], labels={DRIVER: "580"})
    hub.node("other0", labels={DRIVER: "570"})
    (incident,) = hub.status().incidents
    assert (incident.message, incident.shared) == ("GPU ... fell off the bus", ("driver 580",))
    assert abs(datetime.now(UTC) - incident.opened - timedelta(hours=2)) < timedelta(minutes=1)
    for n in range(1, 4):
        hub.node(f"other{n}", labels={DRIVER: "580"})
    assert hub.status().incidents[0].shared == ()


def test_a_notification_says_what_is_true_of_all_its_nodes():
    topics = OpenTopics(join_messages=common_message)
    for n, remedy in enumerate((Remedy.REBOOT, Remedy.RESET_GPU)):
        since, message = NOON - timedelta(hours=n), f"GPU {n} has failed"
        topics.add(f"gpu{n}", TopicDetails(kind=Kind.FAULT, cause="x", message=message, remedy=remedy, since=since))
    (change,) = compare({}, topics)[1]
    assert (change.message, change.remedy, change.since.hour) == ("GPU ... has failed", Remedy.NONE, 11)

import contextlib
import signal
from datetime import UTC, datetime, timedelta

import pytest
from agents import nodevet, until
from hubs import fault
from receivers import DIRECT, QUICK, SECRET, Receiver

from nodevet.api.fleet import Disruption, Permit
from nodevet.config import Duration
from nodevet.hub.notices import open_topics
from nodevet.hub.records import NodeRecord
from nodevet.model import Maintenance, State, Verdict
from nodevet.notify.notice import Kind, TopicDetails
from nodevet.notify.options import NotifyOptions, Urls
from nodevet.notify.outbox import Outbox
from nodevet.notify.sending import NotifySetup
from nodevet.notify.topics import OpenTopics, compare

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.fixture
def new_receiver():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Receiver()))


def notifying(hub, *receivers, **options):
    hub.tables["notify"] = {"webhook": [each.url for each in receivers], **QUICK, **options}
    hub.env |= DIRECT
    return hub


def test_changes_are_grouped_and_an_incident_is_told_once(new_receiver, hub):
    web = new_receiver()
    notifying(hub, web, group_for="4s").start()  # each group of changes below must fit into it
    nodes = [hub.node(f"gpu{number:03}") for number in range(1, 8)]
    for node in nodes[:2]:
        node.tell(fault(message="it fell off, @everyone"))
    nodes[2].tell(fault("hot", severity="warning"), state="degraded")
    assert web.told(1) == [("began", "fault", "xid-79", "gpu[001-002]")]
    said = "xid-79 on gpu[001-002] (2 nodes): it fell off, (at)everyone; remedy: reboot; since "
    assert web.nth(1)["text"] == said + web.nth(1)["changes"][0]["since"][:19] + "Z"
    assert (web.nth(1)["schema"], web.nth(1)["source"]) == (1, "hub")

    nodes[0].tell(fault(message="other words for the same fault"))
    hung = fault("hung", check="scratch", subject="mount:/scratch")
    for node in nodes[2:6]:
        node.tell(hung)
    assert web.told(2) == [("began", "incident", "scratch mount:/scratch hung", "gpu[003-006]")]
    assert web.nth(2)["changes"][0]["shared"] == ["mount /scratch"]

    nodes[6].tell(hung)  # neither its growth nor its shrinking is news
    nodes[2].tell()
    nodes[0].tell()
    assert web.told(3) == [("ended", "fault", "xid-79", "gpu001")]
    hub.command("forget", hosts="gpu002")
    for node in nodes[3:]:
        node.tell()
    assert web.told(4) == [("ended", "incident", "scratch mount:/scratch hung", "gpu[003-007]")]


def test_maintenance_pages_nobody_and_then_lists_who_is_not_back(new_receiver, lite_hub):
    web = new_receiver()
    hub = notifying(lite_hub, web).start(return_within="5s")
    back, broken, other = map(hub.node, ("gpu1", "gpu2", "gpu3"))
    plan = Maintenance(back.now() + timedelta(hours=1), reason="new firmware")
    for node in (back, broken):
        node.tell(fault(), maintenance=plan)
    other.tell(fault("xid-48"))
    assert web.told(1) == [("began", "fault", "xid-48", "gpu3")]
    back.tell(state="pending")
    ended = datetime.now(UTC)
    broken.tell(fault())
    back.tell()
    assert web.told(2) == [("began", "not_returned", "maintenance", "gpu2")]
    assert datetime.fromisoformat(web.nth(2)["time"]) > ended + timedelta(seconds=5)
    broken.tell()
    assert web.nth(3)["title"] == "nodevet: back from maintenance: gpu2"


@pytest.mark.parametrize(("action", "minute", "told"), [("reboot", 59, 0), ("reboot", 61, 1), ("evict", 1, 1)])
def test_silence_is_excused_only_while_a_reboots_permit_lasts(action, minute, told):
    node = NodeRecord(verdict=Verdict(node="gpu1", state=State.HEALTHY), since=NOON, silent=True)
    permit = Permit(node="gpu1", action=Disruption(action), granted=NOON, expires=NOON + timedelta(hours=1))
    found = open_topics({"gpu1": node}, {}, {"gpu1": permit}, NOON + timedelta(minutes=minute), 600)
    assert [change.kind for change in compare({}, found)[1]] == ["silent"] * told


def test_each_target_is_retried_alone_across_a_restart_and_no_secret_is_kept(new_receiver, hub):
    good, down, hung = new_receiver(), new_receiver(), new_receiver()
    down.status, hung.status = 503, None
    (token := hub.folder / "token").write_bytes(b"\xef\xbb\xbf t0ken-" + SECRET.encode() + b"\r\n")
    notifying(hub, good, down, hung, webhook_token_file=token, timeout="4s", retry_after="1s").start()
    node = hub.node("gpu1")
    node.tell(fault())
    good.nth(1)
    node.tell(fault(), fault("xid-48"))
    good.nth(2)
    until(
        lambda: "webhook-1: nodevet: xid-48" in hub.log and "webhook-2, and will" in hub.log and hung.tries, "the tries"
    )
    assert good.authorization == f"Bearer t0ken-{SECRET}"
    node.hang_up()
    assert hub.stop() == 0
    down.status = 200
    hub.start()
    until(lambda: good.got[1] in down.got, "both to arrive")
    assert [*{each["id"]: each for each in down.got}.values()] == good.got[:2]  # a try that was cut off is repeated
    kept = [path.read_bytes() for path in hub.state_dir.glob("*")]
    assert SECRET not in f"{hub.log} {hub.events()} {kept}"


@pytest.mark.peer
@pytest.mark.parametrize("new_hub", ["postgres"], indirect=True)
def test_one_of_two_hubs_sends_and_the_other_takes_over(new_receiver, new_hub):
    web = new_receiver()
    first, second = (notifying(new_hub(), web, timeout="5s").start() for _ in range(2))
    node = second.node("gpu1")
    for number in range(1, 4):
        node.tell(*[fault()] * (number % 2))
        assert web.told(number)[0][0] == ("began" if number % 2 else "ended")
    until(lambda: (first.log + second.log).count("notified") == 3, "the last one to be settled")
    first.stop(signal.SIGKILL)
    node.tell()
    until(lambda: web.got[-1]["changes"][0]["status"] == "ended", "the other hub")
    assert len({each["id"] for each in web.got[:3]}) == 3 and len({each["id"] for each in web.got}) == 4


def test_an_incident_is_told_once_more_when_it_reaches_the_cap():
    told, said = {}, []
    for capped in ("", "", "gpu2", "gpu[1-2]", "", "gpu1"):
        found = OpenTopics()
        for name in ("gpu1", "gpu2"):
            found.add(name, TopicDetails(kind=Kind.INCIDENT, cause="probe", message="", incident=1, capped=capped))
        told, changes = compare(told, found)
        said += [(change.status, change.hosts, change.capped) for change in changes]
    assert said == [("began", "gpu[1-2]", ""), ("began", "gpu[1-2]", "gpu2")]


def test_what_waits_is_bounded_and_tries_grow_rarer():
    options = NotifyOptions(webhook=Urls(("http://localhost/",)), retry_for=Duration(3600))
    box, setup = Outbox({}, {}, {}), NotifySetup(options, options.targets())
    for minute in range(150):
        (found := OpenTopics()).add("gpu1", TopicDetails(kind=Kind.FAULT, cause=f"code-{minute}", message=""))
        box.post(found, "hub", setup, now := NOON + timedelta(minutes=minute))
    assert len(box.notices) == 100
    pauses = []
    for _ in range(8):
        assert box.claim("webhook-1", options, now) and not box.claim("webhook-1", options, now)
        assert pauses or box.progress["webhook-1"].dropped == 89  # those older than an hour
        box.postpone("webhook-1", options, now)
        pauses.append((box.progress["webhook-1"].not_before - now).seconds)
        now += timedelta(seconds=pauses[-1])
    assert pauses == [5, 10, 20, 40, 80, 160, 300, 300]


def test_a_bad_target_stops_the_hub_and_is_not_quoted(lite_hub):
    lite_hub.tables["notify"] = {"urls": [f"slak://{SECRET}"]}
    done = nodevet("hub", "--debug", "--config", lite_hub.write())
    assert done.returncode == 2 and "notify.urls, entry 1: apprise does not accept" in done.stderr
    assert SECRET not in done.stderr

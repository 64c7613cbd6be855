"""What the page's routes answer. tests/peers/test_page.py has a browser look at it."""

import html
import json
import re
import shlex
from datetime import UTC, datetime

import sqlalchemy as sa
from agents import until
from hubs import ask, fault, news

from nodevet.hub.page import availability
from nodevet.hub.storage import tables


def test_a_viewer_gets_only_what_has_changed(lite_hub):
    hub = lite_hub.start()
    assert "0 of 0 nodes" in news(hub)["changes"]["panels"]["counts"]
    nodes = [hub.node(f"gpu{number}") for number in (1, 2, 3)]
    until(lambda: {"lemons", "availability"} <= news(hub)["changes"]["panels"].keys(), "the slow panels")
    until(lambda: "3 of 3 nodes" in news(hub)["changes"]["panels"]["counts"], "the counts")
    cursor, own = news(hub)["cursor"], news(hub, path="/page/news/gpu1")["cursor"]
    nodes[0].ask()
    assert news(hub, cursor)["changes"] == {"cells": {}, "odd": {}, "panels": {}}
    assert not news(hub, own, "/page/news/gpu1")["changes"]["panels"]
    for path in ("/page/news", "/page/news/gpu1", "/page/outliers"):  # a page of another release must reload
        assert ask(hub, f"{path}?edition=1")[0] == ask(hub, path, Referer="http://localhost/")[0] == 403

    nodes[0].tell(fault())
    hub.command("forget", hosts="gpu3")
    later = news(hub, cursor)
    assert later["changes"]["cells"] == {"gpu1": ["unhealthy", "", "", "xid-79", "xid-79!"], "gpu3": None}
    assert not later["afresh"]
    assert "xid-79!" in news(hub, own, "/page/news/gpu1")["changes"]["panels"]["facts"]
    for foreign in ("0123456789ab-1", cursor + "9" * 5000, cursor + "%C2%B2", "-"):
        everything = news(hub, foreign)
        assert everything["afresh"] and "gpu2" in everything["changes"]["cells"]


def test_odd_requests_and_words(lite_hub):
    hub, words = lite_hub.start(), {"check": "--all", "subject": "a'; $(b) <c>", "code": "d e"}
    hub.node("gpu1").tell(fault(clears_on="operator", **words))
    code, headers, text = ask(hub, "/nodes/GPU1")
    assert code == 200 and "default-src 'none'" in headers["content-security-policy"]
    command = shlex.split(html.unescape(re.search(r'class="command">([^<]*)</code>', text)[1]))
    assert command == ["nodevet", "fleet", "clear", "--reason", "WHY", "--", "gpu1", *words.values()]

    code, _, text = ask(hub, "/nodes/%3Cblink%3E%00%ff")
    assert code == 404 and "knows no node" in text and "<blink>" not in text
    assert ask(hub, "/page/static/..")[0] == 404
    assert ask(hub, "/sign-in", "token=" + "x" * 5000)[0] == 400
    assert "not a token" in ask(hub, "/sign-in", b"token=a%0d%0ab\xff")[2]
    assert ask(hub, "/sign-in", "token=x", **{"sec-fetch-site": "cross-site"})[0] == 403
    assert ask(hub, "/sign-in", "token=x&then=//elsewhere.invalid")[1]["location"] == "/"


def test_an_incident_that_is_over_keeps_its_page(hub):
    hub.start()
    for node in (nodes := [hub.node(f"gpu{number}") for number in (1, 2, 3)]):
        node.tell(fault())
    assert "nodevet fleet agree 1" in ask(hub, "/incidents/1")[2]
    for node in nodes:
        node.tell()
    until(lambda: "incident 1 is over" in ask(hub, "/incidents/1")[2], "its last event")
    assert "xid-79 on gpu[1-3]" in ask(hub, "/incidents/1")[2]


def test_availability_has_a_gap_where_no_hub_ran():
    now = datetime(2026, 3, 2, 12, 1, tzinfo=UTC)
    samples = {
        3 * 86400: {"silent": 10},
        7200: {"healthy": 9, "degraded": 1},
        600: {},
        0: {"healthy": 8, "pending": 1, "unhealthy": 1},
    }
    with sa.create_engine("sqlite://").begin() as connection:
        tables.samples.create(connection)
        rows = [{"time": now.timestamp() - age, "counts": json.dumps(counts)} for age, counts in samples.items()]
        connection.execute(tables.samples.insert(), rows)
        day, week, _ = availability.charts(connection, now)
    assert (day.mean, day.lowest, day.floor) == (90, 80, 80)
    assert day.runs == [[(87, 0), (88, 0)], [(95, 100), (96, 100)]]
    assert (week.mean, week.floor) == (60, 0)

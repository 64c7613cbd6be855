"""What the page shows of measurements and holds. tests/peers/test_page.py has a browser look at it."""

import html
import re
from datetime import UTC, datetime, timedelta

import pytest
from agents import until
from hubs import ask, measured, news

from nodevet.hub.packing import pack
from nodevet.hub.page import histogram, listings, node_measurements
from nodevet.hub.page.fleet_spreads import describe_gap, rank
from nodevet.hub.page.render import panel
from nodevet.hub.spreads import find_spreads
from nodevet.model import Basis, Better, Comparison, Hold, HoldKind, JobCount

HOSTILE = "\"'></title></svg><img src=x onerror=alert(1)>{{7*7}}"
OUTLIER = {"comparison": Comparison.OUTLIER, "expected": 100, "against": Basis.SIBLINGS}


def words(markup):
    """The text, as a person reads it."""
    inline = re.sub(r"</?(b|a|span|code)\b[^>]*>", "", markup.replace("</span><span", "</span> <span"))
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inline)).split())


def ranked(nodes):
    since = datetime.now(UTC) - timedelta(days=1)
    return rank(find_spreads({name: pack(own, since) for name, own in nodes.items()}), 1)


def fleet_of(*values, **fields):
    return ranked({f"gpu{n}": [measured(value, **fields)] for n, value in enumerate(values)})


def listed(make, fleet, group="", search="", page=""):
    return make(fleet, listings.ListingQuery(group, search, page)).html


def test_a_spread_names_its_outliers_and_follows_changes(lite_hub):
    hub = lite_hub.start()
    nodes = [hub.node(f"gpu{number}") for number in range(5)]
    empty = "No measurements yet. nodevet fleet test HOSTS makes them."
    until(lambda: empty in words(news(hub)["changes"]["panels"].get("worst_spreads", "")), "the hint")
    assert empty in words(ask(hub, "/measurements")[2])
    assert "nodevet fleet test gpu1 makes them" in words(ask(hub, "/nodes/gpu1")[2])

    for node, value in zip(nodes, (100, 101, 102, 80), strict=False):
        node.measure(measured(value, subject="gpu:0", model="H100"))
    nodes[4].measure(measured(50, subject="gpu:0", model="H100", **OUTLIER))
    shown = until(lambda: "5 values on 5" in (text := ask(hub, "/measurements")[2]) and text, "the outlier")
    for part in (
        "speed bench · H100 Median 100 GB/s higher is better",
        "50 102 5 values on 5 nodes · 1 outlier, 1 suspect",
        "outlier: gpu4 gpu:0 50, 50% worse than its siblings (100)",
        "suspect: gpu3 gpu:0 80, 20% worse than its peers (100)",
    ):
        assert part in words(shown)
    assert 'href="/nodes/gpu4"' in shown and 'aria-label="Histogram from 50 to 102 GB/s"' in shown
    assert "gpu4 gpu:0 speed is 50 GB/s" in words(news(hub)["changes"]["panels"]["worst_outliers"])
    # Its agent had no peers to compare with, and the page must not contradict the spread.
    own = ask(hub, "/nodes/gpu3")[2]
    assert "80 GB/s 20% worse 100 like its peers suspect" in words(own)
    assert "101 GB/s 1% better 100 like its peers ok" in words(ask(hub, "/nodes/gpu1")[2])
    address = re.search(r'href="(/measurements/\w+)"', own)[1]
    assert "1 outlier outlier: gpu4" in words(ask(hub, address)[2])

    paths = "/page/news", "/page/news/gpu4", "/page/measurements", f"/page{address}", "/page/outliers"
    cursors = {path: news(hub, path=path)["cursor"] for path in paths}
    assert not any(news(hub, cursors[path], path)["changes"]["panels"] for path in paths[1:])
    nodes[4].measure(measured(99, subject="gpu:0", model="H100"))

    def sent(path):
        return words(" ".join(news(hub, cursors[path], path)["changes"]["panels"].values()))

    until(lambda: "None confirmed, and 1 suspect." in sent("/page/outliers"), "the outlier to go")
    assert "None confirmed" in sent("/page/news") and "99 GB/s 1% worse" in sent("/page/news/gpu4")
    assert "5 nodes · 1 suspect" in sent("/page/measurements") and "5 nodes · 1 suspect" in sent(f"/page{address}")

    code, headers, text = ask(hub, "/measurements/%3Cblink%3E%00%ff%7B")
    assert code == 404 and "no spread at this address" in text and "<blink>" not in text
    assert "default-src 'none'" in headers["content-security-policy"]
    for query in ("page=0", "page=-1", "page=" + "9" * 5000, "page=%C2%B2", "q=%00h100&page=x", "q=SPEED+h100"):
        assert "Median 100 GB/s" in words(ask(hub, f"/measurements?{query}")[2])
    text = ask(hub, "/measurements?q=%22%3E%3Cblink%3E")[2]
    assert "No measurement has all of these words" in text and "<blink>" not in text


def test_a_node_shows_its_holds(lite_hub):
    hub, end = lite_hub.start(), datetime.now(UTC) + timedelta(hours=1)
    node = hub.node("gpu1")
    test = Hold(kind=HoldKind.TEST, until=end, by="ann", reason=HOSTILE, waiting=True)
    node.tell(state="pending", reason=test.summary, holds=[test], jobs=JobCount.of(2, "", kept_out=True))
    text = ask(hub, "/nodes/gpu1")[2]
    assert f"Held for a test by ann: {HOSTILE}. It waits for jobs to end." in words(text) and "<img src=x" not in text
    assert "2 jobs still run" in text
    assert news(hub)["changes"]["cells"]["gpu1"][::3] == ["pending", "testing"]

    for fields, expected in (
        ({"kind": "repair", "subjects": ["gpu:1"]}, "Held for a repair of gpu:1. It keeps new jobs out."),
        ({"kind": "maintenance", "admits_jobs": True}, "Held for maintenance. It keeps no job out."),
        ({"kind": "test", "admits_jobs": True}, "Held for a test. It gives way to any job."),
    ):
        node.tell(holds=[Hold(until=end, **fields)])
        assert expected in words(ask(hub, "/nodes/gpu1")[2])
    until(lambda: "Held for a test: gpu1" in words(news(hub)["changes"]["panels"]["causes"]), "the overview")
    node.tell()
    assert "Held for" not in ask(hub, "/nodes/gpu1")[2]


@pytest.mark.parametrize(
    ("values", "better", "expected"),
    [
        ((100, 50), Better.HIGHER, "2 values on 2 nodes · not compared across nodes: fewer than 3 have it"),
        ((100, 100, 50), None, "not compared: neither way is better"),
        ((0, 0, 5), Better.LOWER, "not compared: the median is 0"),
        ((7, 7, 7), Better.LOWER, "7 7 3 values on 3 nodes · no outliers"),
        ((10, 10, 15), Better.LOWER, "15, 50% worse than its peers (10)"),
        ((-10, -10, -15), Better.HIGHER, "-15, 50% worse than its peers (-10)"),
        ((5e-324, 5e-324, 1e100), Better.LOWER, "1e+100, over 999% worse"),
    ],
)
def test_what_a_spread_says(values, better, expected):
    shown = listed(listings.list_spreads, fleet_of(*values, better=better))
    assert expected in words(shown)
    assert ("no outliers" in shown) == ("no outliers" in expected)
    assert all(0 <= float(place) <= 100 for place in re.findall(r' x\d?="([^"]*)%"', shown))


def test_two_mounts_have_spreads_that_can_be_told_apart():
    fleet = ranked({"gpu1": [measured(1, subject=f"mount:{path}", model="Xeon") for path in ("/tmp", "/scratch")]})
    shown = listed(listings.list_spreads, fleet)
    assert "bench · mount:/tmp · Xeon" in shown and "bench · mount:/scratch · Xeon" in shown


def test_the_histogram_shows_one_value_among_thousands():
    nodes = {f"gpu{n}": [measured(100, subject=f"gpu:{gpu}") for gpu in range(100)] for n in range(20)}
    nodes |= {"slow": [measured(0, subject="gpu:0", **OUTLIER)], "fast": [measured(125, subject="gpu:0")]}
    drawn = histogram.draw(*ranked(nodes).by_id.values())
    assert [(bar.left, bar.height, bar.count) for bar in drawn.bars] == [(0, 2, 1), (80, 44, 2000), (95, 2, 1)]
    assert (drawn.median, [(mark.place, mark.values[0].node) for mark in drawn.outliers]) == (80, [(0, "slow")])
    assert describe_gap(100.4, 100, Better.HIGHER) == describe_gap(1, 0, Better.HIGHER) == ""


def test_words_from_scripts_stay_text():
    fields = dict.fromkeys(("name", "unit", "check", "model", "setup", "subject"), HOSTILE)
    fleet = fleet_of(50, 50, 50, **fields, **OUTLIER)
    (group,) = fleet.by_id
    shown = [
        listed(make, fleet, group) for make in (listings.list_spreads, listings.show_spread, listings.list_outliers)
    ]
    for each in [
        *shown,
        *(panel(name, fleet, template="spreads.html") for name in ("worst_spreads", "worst_outliers")),
    ]:
        assert HOSTILE in words(each) and "<img" not in each


def test_hundreds_of_spreads_and_outliers_stay_within_the_limits():
    nodes = {f"gpu{n:03}": [measured(n / 4, name=f"bad-{n // 150}", **OUTLIER)] for n in range(250)}
    nodes["many"] = [measured(1, name=f"fine-{n:03}") for n in range(298)]
    fleet = ranked(nodes)
    spreads, outliers = (panel(name, fleet, template="spreads.html") for name in ("worst_spreads", "worst_outliers"))
    assert "The worst 6 of 300 spreads" in spreads and "And 147 more" in spreads and len(spreads) < 20_000
    assert "250 outliers on at least 200 nodes" in outliers and "And 192 more nodes" in outliers
    assert re.findall(r"/nodes/(\w+)", outliers) == [f"gpu{n:03}" for n in range(8)]

    pages = [listed(listings.list_spreads, fleet, page=str(number)) for number in range(1, 14)]
    assert [group for page in pages for group in re.findall(r'<h2><a href="/measurements/(\w+)', page)] == [
        *fleet.by_id
    ]
    assert 'rel="next"' in pages[11] and 'rel="next"' not in pages[12]
    assert "?q=fine-1&page=2" in html.unescape(listed(listings.list_spreads, fleet, search="fine-1"))
    assert listed(listings.list_outliers, fleet, page="2").count("/nodes/") == 100
    worst = listed(listings.show_spread, fleet, next(iter(fleet.by_id)))
    assert "The worst 100 of 150 outliers" in worst and worst.count("/nodes/") == 100


def test_a_node_with_too_many_measurements_keeps_its_outliers():
    own = [measured(100, subject=f"cpu:{cpu}", name=f"m{n}") for cpu in range(50) for n in range(10)]
    subjects = node_measurements.list_by_subject([*own, measured(50, subject="cpu:49", **OUTLIER)], ranked({}))
    assert sum(len(each.rows) for each in subjects) == node_measurements.MAX_ROWS
    assert [each.subject for each in subjects[:4]] == ["cpu:49", "cpu:0", "cpu:1", "cpu:2"]
    assert subjects[0].tally == {Comparison.OUTLIER: 1, Comparison.NOT_COMPARED: 10}

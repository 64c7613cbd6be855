"""An operator's work on the page, in Chromium. All tests share one hub, and leave its fleet as they found it."""

# ruff: noqa: F811
import re
import tempfile
from pathlib import Path

import pytest
from agents import until
from hubs import Hub, fault
from page_fleet import LONG_NAME, LONG_TEXT, NOTE, add_note, gpus_of, populate, store_silent_node
from peers.chromium import HUB, browser, cell, network, page, paste, start_with_tls  # noqa: F401
from playwright.sync_api import expect

from nodevet.hub.page.signin import COOKIE

CUT_OFF = """() => [...document.querySelectorAll("body *")].filter((each) => {
  if (!each.checkVisibility() || each.closest("svg, .unseen, .mark, progress")) return false;
  const { left, right } = each.getBoundingClientRect();
  return left < 0 || right > innerWidth || (each.clientWidth && each.scrollWidth > each.clientWidth + 2);
}).map((each) => each.outerHTML.slice(0, 150))"""


@pytest.fixture(scope="module")
def hub(network):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # a busy disk would look like an outage
        hub = Hub(Path(folder))
        try:
            start_with_tls(hub, network)
            store_silent_node(hub, "gpu39")
            hub.nodes = populate(hub)
            add_note(hub, "gpu[05,10]", "https://tickets.example.org/" + "browse" * 20)
            hub.command("pause", reason="the vendor is on site")
            hub.shows(gpu39="silent")
            yield hub
        finally:
            hub.close()


@pytest.fixture(autouse=True)
def _signed_in(hub, page):
    page.context.add_cookies([{"name": COOKIE, "value": hub.tokens["ops"], "url": HUB, "secure": True}])


def open_overview(page):
    page.goto(HUB)
    expect(page.locator("#map a")).to_have_count(40)
    expect(page.locator("#lemons")).to_contain_text("gpu07")
    expect(page.locator("#availability figure")).to_have_count(3)


def row(page, cause):
    return page.locator("#causes tr", has_text=cause)


def top(locator):
    return round(locator.bounding_box()["y"])


def test_the_map_is_drawn_when_its_script_arrives_late(page):
    held = []
    page.route("**/map.js*", lambda route: held.append(route))
    page.goto(HUB, wait_until="commit")
    until(lambda: page.evaluate("typeof live") == "object" and held, "the scripts before it to run", 60)
    # A request for news that the page has made by now is answered before ours.
    page.evaluate("async () => { await (await fetch(document.querySelector('main').dataset.news)).text() }")
    held[0].continue_()
    expect(page.locator("#map a")).to_have_count(40)


def test_a_live_update_moves_nothing(hub, page):
    page.set_viewport_size({"width": 1440, "height": 500})
    open_overview(page)
    page.locator("#search").fill("gpu")
    expect(page.locator("#found")).to_have_text("39 of 40 shown")
    row(page, "xid-74").locator("summary").click()
    row(page, "xid-74").locator(".where .host-list").click()
    (button := row(page, "xid-137").locator(".copy")).focus()
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#causes .where code'))")
    row(page, "xid-74").evaluate("row => row.scrollIntoView()")
    place = top(row(page, "xid-74"))

    # A row appears before the focused one, the selected list grows, and a banner appears above them all.
    hub.nodes[1].tell(fault("xid-48"), gpus=gpus_of(1))
    hub.nodes[2].tell(fault("xid-74", message="GPU 0 has an NVLink error"), gpus=gpus_of(2))
    hub.nodes[3].tell(fault(observed=True), state="degraded", would_be="unhealthy", gpus=gpus_of(3))
    expect(page.locator("#observed")).to_be_attached()
    expect(page.locator("#pulse")).to_have_text("Selection is old")
    expect(button).to_be_focused()
    expect(row(page, "xid-74").locator("details")).to_have_attribute("open", "")
    expect(page.locator("#search")).to_have_value("gpu")
    assert page.evaluate("`${getSelection()}`") == "gpu[14-16,18]"
    assert abs(top(row(page, "xid-74")) - place) <= 1
    page.evaluate("getSelection().empty()")
    expect(row(page, "xid-74").locator(".where .host-list")).to_have_text("gpu[02,14-16,18]")

    row(page, "xid-48").get_by_role("link").focus()
    for number in (1, 2, 3):
        hub.nodes[number].tell(gpus=gpus_of(number))
    expect(row(page, "xid-48")).to_have_count(0)
    expect(page.locator("#causes tbody")).to_be_focused()  # and not another node's link


def test_the_focus_follows_what_moves_and_outlasts_a_panel(page):
    open_overview(page)
    page.get_by_text("Other commands").click()
    (button := page.locator("#incidents .copyable", has_text="fleet silence").locator(".copy")).focus()
    page.evaluate("live.show(incidents, incidents.innerHTML.replace(/<.?details.*?>/g, ''))")
    expect(button).to_be_focused()
    page.locator("#returned a").first.focus()
    page.evaluate("live.show(returned, '')")
    expect(page.locator("div:focus > #brake")).to_be_attached()


def test_a_nodes_page_and_the_filtered_map_keep_the_focus(hub, page):
    node, warning = hub.nodes[4], fault("hot", severity="warning", clears_on="operator")
    node.tell(warning, state="degraded", gpus=gpus_of(4))
    page.goto(f"{HUB}/nodes/gpu04")
    (button := page.locator("#faults article", has_text="hot").locator(".copy")).focus()
    node.tell(fault("worse", clears_on="operator"), warning, gpus=gpus_of(4))
    expect(page.locator("h1")).to_have_text("gpu04 unhealthy")
    expect(button).to_be_focused()

    page.goto(f"{HUB}/?q=worse")
    expect(page.locator("#found")).to_have_text("1 of 40 shown")
    page.keyboard.press("m")
    node.tell(gpus=gpus_of(4))
    expect(page.locator("#found")).to_have_text("0 of 40 shown")
    expect(cell(page, "gpu04")).to_be_focused()


def test_back_restores_the_place_the_focus_and_the_filter(page):
    page.set_viewport_size({"width": 1440, "height": 500})
    open_overview(page)
    page.locator("#search").fill("is:unhealthy")
    page.get_by_label("Only cliques with trouble").check()
    page.get_by_text("7 days", exact=True).click()
    row(page, "xid-74").locator("summary").click()
    (link := row(page, "xid-137").get_by_role("link")).focus()
    expect(page.locator("#found")).to_have_text("6 of 40 shown")
    place = top(link)
    assert page.evaluate("scrollY") > 300
    page.keyboard.press("Enter")
    page.wait_for_url("**/nodes/gpu08")  # and for its scripts, which remember the place
    (gpu := page.locator("#gpus a")).click()
    expect(page.locator("h1")).to_have_text("GPU 1652900000008")
    page.go_back()
    expect(gpu).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()
    assert abs(top(link) - place) <= 1
    expect(page.locator("#search")).to_have_value("is:unhealthy")
    expect(page.locator("#found")).to_have_text("6 of 40 shown")
    expect(page.get_by_label("Only cliques with trouble")).to_be_checked()
    expect(page.get_by_label("7 days", exact=True)).to_be_checked()
    expect(row(page, "xid-74").locator("details")).to_have_attribute("open", "")


def test_the_overview_tells_what_to_do_next(page):
    open_overview(page)
    incident = page.locator("#incidents article")
    expect(incident).to_contain_text("began 3 h ago")
    expect(incident.locator(".command")).to_contain_text(["fleet agree 2", "fleet silence @incident-2", "fleet clear"])
    expect(row(page, "xid-74").locator(".long > .quiet")).to_contain_text("GPU ... has an NVLink error · began 3 h ago")
    expect(page.locator("#capped")).to_contain_text("2 nodes with a critical fault are still in service")
    expect(cell(page, "gpu21")).to_have_accessible_name("gpu21, degraded, kept in service: scratch gone")
    expect(page.locator("#returned")).to_contain_text(re.compile("1652900000009 in gpu10.*xid-64 on gpu09", re.S))
    expect(page.locator("#differences")).to_contain_text(re.compile("gpu05 .*browse driver.*575.57.08"))
    cell(page, "gpu07").hover()
    for part in ("#readout", "#causes", "#lemons"):
        expect(page.locator(part)).to_contain_text(NOTE)
    for where, text in ((row(page, "xid-74").locator(".where"), "gpu[14-16,18]"), (incident, "nodevet fleet agree 2")):
        where.locator(".copyable", has_text=text).locator(".copy").click()
        assert paste(page) == text
        open_overview(page)  # the answer to the pasted search would move the page under the next click
    page.locator("#capped .host-list").click()
    assert page.evaluate("`${getSelection()}`") == "gpu[21-22]"
    page.get_by_role("navigation").get_by_role("link", name="Report").click()
    expect(page.locator("h1")).to_contain_text("eport")


def test_a_nodes_page_tells_why(page):
    for name, part, text in (
        ("gpu07", "#remedy", "Repairs are paused for the whole fleet, by root: the vendor is on site"),
        ("gpu07", "#lemon", "Taken out 9 times"),
        ("gpu07", ".title", NOTE),
        ("gpu14", "#remedy", "held back until an operator agrees to incident 2"),
        ("gpu14", ".title", "unhealthy since 3 h ago"),
        ("gpu21", ".title", "It has a critical fault, and is still in service"),
        ("gpu05", "#differs", re.compile("clique:.*575.57.08.*12 peers.*hardware:.*575.57.08.*37 peers", re.S)),
        ("gpu39", "#gpus", "unknown"),
    ):
        if not page.url.endswith(name):
            page.goto(f"{HUB}/nodes/{name}")
        expect(page.locator(part)).to_contain_text(text)
    expect(page.locator("main .healthy")).to_have_count(0)  # nothing is green on a silent node
    page.goto(f"{HUB}/nodes/gpu10")
    expect(page.locator("#gpus")).to_contain_text("with a bad past: xid-64 on gpu09")
    page.get_by_role("link", name="1652900000009").click()
    expect(page.locator("#listing .entry")).to_contain_text(["gpu10", "gpu09", "xid-64 on gpu09"])


def test_search_has_no_dead_ends(page):
    def search(text):
        page.wait_for_load_state()  # a page shows its text before its scripts take the keys
        page.keyboard.press("/")
        page.keyboard.insert_text(text)
        page.keyboard.press("Enter")

    page.goto(f"{HUB}/nodes/gpu7")
    expect(page.locator(".title")).to_contain_text("Similar names: gpu07")
    for text, name in ((" GPU03.Example.org ", "gpu03"), ("1652900000012", "gpu12"), ("ops-1042", "gpu07")):
        search(text)
        expect(page.locator("h1")).to_contain_text(name)
    search("1652900000010")  # it has left the fleet
    expect(page.locator("#listing")).to_contain_text("It is in no node now")
    search("gpu[01-05/2] gpu[38-41]")
    expect(page.locator("#found")).to_have_text("5 of 40 shown")
    expect(page.locator("#results")).to_contain_text("Not in the fleet:gpu[40-41]")
    search("no such thing")
    expect(page.locator("#results")).to_contain_text("Nothing matches “no such thing”")
    page.get_by_role("button", name="is:capped").click()
    expect(page.locator("#results .host-list")).to_have_text("gpu[21-22]")
    search("retired1")
    page.locator("#results").get_by_role("link", name="retired1").click()
    expect(page.locator(".title")).to_contain_text(re.compile("it was forgotten.*sold for scrap", re.S))
    search("@incident-1")
    page.get_by_role("link", name="What became of incident 1").click()
    expect(page.locator("#listing")).to_contain_text(re.compile(r"is over.*gpu\[30-32\]", re.S))


def test_nothing_is_cut_off_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    open_overview(page)
    cell(page, LONG_NAME).focus()
    expect(page.locator("#causes")).to_contain_text(LONG_TEXT)
    details = f"/nodes/{LONG_NAME}", f"/nodes/{LONG_NAME}x", "/nodes/gpu14", "/nodes/gpu10", "/gpus/1652900000009"
    for path in ("", "/?q=directory", *details, "/incidents/2", "/differences", "/measurements", "/report"):
        if path:
            page.goto(HUB + path)
        if "?q=" in path:
            expect(page.locator("#results")).to_contain_text(LONG_NAME)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert (path, page.evaluate(CUT_OFF)) == (path, [])
        assert page.evaluate("document.documentElement.scrollWidth") == 390

"""The report's page in Chromium."""

import csv

from histories import BASE, HOUR, action, at, of_fault, store
from peers.test_page import HOSTILE, HUB, browser, hub, network, page, sign_in
from playwright.sync_api import expect

__all__ = ["browser", "hub", "network", "page"]  # fixtures
CUT_OFF = """() => [...document.querySelectorAll("main *:not(.unseen, input)")].filter(each =>
    each.getBoundingClientRect().right > innerWidth || (each.clientWidth && each.scrollWidth > each.clientWidth + 1)
).map(each => each.outerHTML.slice(0, 80))"""


def test_choosing_a_period_and_downloading_it_also_on_a_phone(hub, page):
    long = {"check": HOSTILE, "subject": "mount:/" + "scratch" * 12, "code": "hung"}
    store(
        hub,
        gpu1=[(0, action("started")), (10, of_fault("opened")), (14, of_fault("cleared"))],
        gpu2=[(0, action("started")), (30, of_fault("opened", **long)), (36, of_fault("cleared", **long))],
        gpu3=[(0, action("started")), (1, action("maintenance")), (3, action("maintenance-end"))],
    )
    hub.node("gpu2")
    assert hub.cli("note", "gpu2", f"ticket 7 {HOSTILE}").returncode == 0

    assert page.goto(f"{HUB}/report.csv").status == 401
    assert page.goto(f"{HUB}/report?since={BASE}&until={BASE + 100 * HOUR}").status == 401
    sign_in(page, hub.tokens["ops"])
    expect(page.locator("#available b")).to_have_text("96.000%")
    expect(page.locator("#unplanned")).to_contain_text(HOSTILE)
    expect(page.locator("#worst")).to_contain_text(f"ticket 7 {HOSTILE}")
    expect(page.locator("main img")).to_have_count(0)
    page.wait_for_load_state()  # the text is there before the style sheets
    for width in (1440, 820, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(CUT_OFF) == []

    page.get_by_label("Until").fill(f"{at(12 * HOUR):%Y-%m-%dT%H:%M}")
    page.get_by_label("Nodes").fill("gpu[1-2]")
    page.get_by_role("button", name="Show").click()
    expect(page.locator("#lost b")).to_have_text("2.00")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
    assert [(row["name"], row["node_hours"]) for row in rows if row["section"] == "cause"] == [("xid-79", "2.0")]

    page.get_by_role("link", name="24 hours").click()
    expect(page.locator("main")).to_contain_text("No time was lost")
    page.get_by_label("Nodes").fill("nobody")
    page.keyboard.press("Enter")
    expect(page.locator(".problem")).to_contain_text("no node named nobody")

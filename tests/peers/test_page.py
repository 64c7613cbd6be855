"""The hub's page in Chromium, which has a network of its own with only the hub on it."""

# ruff: noqa: F811
import contextlib
import re
import signal
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime

import msgspec
import pytest
from hubs import fault, measured
from peers.chromium import HUB, PLAIN_HOST, browser, cell, network, page, paste, start_with_tls  # noqa: F401
from peers.programs import CHECKOUT
from playwright.sync_api import expect

from nodevet.api.fleet import CLIQUE, DRIVER
from nodevet.config import hosts
from nodevet.hub.records import NodeRecord
from nodevet.model import Basis, CheckResult, Comparison, Gpu, Verdict

HOSTILE = "\"'></title></code><img src=x onerror=alert(1)>{{7*7}}"
# For a text that is shown only for a moment.
KEEP_FIRST_TEXT = """(shown) => new MutationObserver(() => (shown.dataset.first ??= shown.textContent))
  .observe(shown, { childList: true })"""


@pytest.fixture
def hub(lite_hub, network):
    return start_with_tls(lite_hub, network)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def status(page, path, method="GET"):
    return page.evaluate("([path, method]) => fetch(path, {method}).then(answer => answer.status)", [path, method])


def test_signing_in_and_hostile_text(hub, page):
    bad = fault(HOSTILE, check=HOSTILE, subject=HOSTILE, message=HOSTILE, recovery=HOSTILE, clears_on="operator")
    gpus, checks = [Gpu(HOSTILE, "unhealthy", HOSTILE, 0, HOSTILE, HOSTILE)], [CheckResult(HOSTILE, "fail", 0, HOSTILE)]
    for number in (1, 2, 3):
        node = hub.node(f"gpu{number}", labels={CLIQUE: HOSTILE, DRIVER: HOSTILE[number // 3 :], HOSTILE: HOSTILE})
        node.tell(bad, gpus=gpus, checks=checks, repair=HOSTILE)
    node.record({"type": "opened", "message": HOSTILE, "code": HOSTILE, "by": HOSTILE})
    hub.command("pause", reason=HOSTILE)

    assert page.goto(f"{HUB}/nodes/gpu3").status == 401
    assert [status(page, path) for path in ("/page/news", "/page/news/gpu3")] == [401, 401]
    for token, problem in (("wrong", "does not know this token"), (hub.tokens["fleet"], "can't read the fleet")):
        sign_in(page, token)
        expect(page.locator(".problem")).to_contain_text(problem)
    sign_in(page, f" {hub.tokens['ops']} ")
    for part in (".title", "#faults h3", "#incidents", ".gpu", ".timeline", ".labels"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)
    (cookie,) = page.context.cookies()
    assert (cookie["httpOnly"], cookie["secure"], cookie["sameSite"]) == (True, True, "Lax")
    assert status(page, "/api/v1/status") == status(page, "/api/v1/resume", "POST") == 401  # it opens only the page

    page.get_by_role("link", name="Fleet").click()
    expect(cell(page, "gpu3")).to_have_class(re.compile("odd"))
    cell(page, "gpu3").hover()
    for part in ("#incidents", "#causes", "#brake", "#readout"):
        expect(page.locator(part)).to_contain_text(HOSTILE)
    expect(page.locator("main img")).to_have_count(0)
    expect(page.locator("#incidents .command").first).to_have_text("nodevet fleet agree 1")

    page.get_by_role("button", name="Sign out").click()
    sign_in(page, hub.tokens["ops"])
    expect(page.locator("#pulse")).to_have_text("Live")
    (hub.folder / "keys/hub/tokens").write_text("")
    expect(page.locator(".problem")).to_contain_text("does not know this token")


def test_it_lists_the_nodes_that_would_be_drained(hub, page):
    nodes = [hub.node(f"gpu{number}") for number in (1, 2, 3)]
    page.goto(HUB)
    sign_in(page, hub.tokens["ops"])
    expect(cell(page, "gpu3")).to_be_visible()
    expect(page.locator("#observed")).to_be_hidden()
    for node in nodes[:2]:
        node.tell(fault(message=HOSTILE, observed=True), state="degraded", would_be="unhealthy")
    expect(page.locator("#observed .host-list").first).to_have_text("gpu[1-2]")
    expect(page.locator("#observed table")).to_contain_text(HOSTILE)
    expect(cell(page, "gpu1")).to_have_accessible_name("gpu1, degraded, would be drained: xid-79")


def test_it_is_live_and_works_from_the_keyboard(hub, network, page):
    nodes = {n: hub.node(f"gpu{n:02}", labels={CLIQUE: f"rack.{n // 13}"}) for n in range(1, 17)}
    page.goto(HUB)
    sign_in(page, hub.tokens["ops"])
    expect(page.locator(".clique p")).to_have_text(["gpu[01-12]12/12", "gpu[13-16]4/4"])
    nodes[14].tell(fault(message="GPU 3 fell off the bus"))
    expect(cell(page, "gpu14")).to_have_accessible_name("gpu14, unhealthy, xid-79")
    expect(page.locator(".tally")).to_have_text(["12/12", "3/4"])
    assert cell(page, "gpu14").evaluate("cell => getComputedStyle(cell, '::before').content") == '"\xd7"'

    for key, name in (("m", "gpu01"), ("ArrowRight", "gpu02"), ("ArrowDown", "gpu08"), ("n", "gpu14")):
        page.keyboard.press(key)
        expect(cell(page, name)).to_be_focused()
    expect(page.locator("#readout")).to_contain_text("fell off the bus")
    page.keyboard.press("/")
    for words, count in (("GPU[02-04,13], gpu09", 5), ("is:healthy rack.1", 3), ("gpu[", 0), ("bus", 1)):
        page.keyboard.press("Escape")
        page.keyboard.type(words)
        expect(page.locator("#found")).to_have_text(f"{count} of 16 shown")
    page.keyboard.press("Enter")
    expect(page.locator(".remedy")).to_have_text("reboot")
    nodes[14].tell()
    expect(page.locator("h1")).to_have_text("gpu14 healthy")

    page.get_by_role("link", name="Fleet").click()
    expect(page.locator("#map a")).to_have_count(16)
    hub.stop()
    expect(page.get_by_role("alert")).to_contain_text("The hub does not answer")
    hub.start(prefix=network.prefix).command("forget", hosts="gpu[13-16]")
    expect(page.locator(".tally")).to_have_text(["12/12"])
    expect(page.locator("#alarm")).to_be_hidden()


def test_spreads_are_live_and_fit_a_phone(hub, page):
    nodes = [hub.node(f"gpu{number}") for number in range(4)]
    foreign = {"name": HOSTILE, "unit": HOSTILE, "model": "W" * 200, "setup": HOSTILE, "subject": f"gpu:{HOSTILE}"}
    for node in nodes:
        node.measure(measured(100, **foreign))
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.goto(f"{HUB}/measurements").status == 401
    assert {status(page, path) for path in ("/outliers", "/page/measurements", "/page/measurements/0")} == {401}
    sign_in(page, hub.tokens["ops"])

    def expect_to_fit():
        page.wait_for_load_state()  # the text can be there before the style sheets
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        expect(page.locator("main img")).to_have_count(0)

    expect(page.locator(".spread")).to_contain_text("no outliers")
    page.get_by_role("link", name=HOSTILE).focus()
    slow = measured(50, **foreign, comparison=Comparison.OUTLIER, expected=100, against=Basis.PEERS)
    nodes[3].measure(slow)
    expect(page.locator(".histogram .outlier")).to_be_visible()
    expect(page.get_by_role("link", name=HOSTILE)).to_be_focused()  # though another link has appeared before it
    expect_to_fit()

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".measured")).to_contain_text("50% worse")
    expect_to_fit()
    page.locator("summary").press("Enter")
    nodes[3].measure(slow, measured(1, **foreign | {"name": "other"}))
    expect(page.locator("summary")).to_contain_text("1 not compared")
    expect(page.locator("summary")).to_be_focused()
    expect(page.locator(".measured")).to_be_hidden()  # as the viewer left it

    page.get_by_role("link", name="Fleet").click()
    expect(page.locator("#worst_outliers").get_by_role("link", name="gpu3")).to_be_visible()
    expect(page.locator("#worst_spreads .histogram")).to_have_count(2)
    expect_to_fit()


def stock(hub, size):
    """Straight into the database of a stopped hub: so many streams would take too long."""
    rows, now = [], datetime.now(UTC)
    for number in range(size):
        verdict = Verdict(node=f"gpu{number:05}", state="healthy" if number % 97 else "degraded")
        node = NodeRecord(verdict=verdict, since=now, labels={CLIQUE: f"rack.{number // 18}"})
        rows.append((verdict.node, msgspec.json.encode(node).decode()))
    with contextlib.closing(sqlite3.connect(hub.state_dir / "hub.db")) as database, database:
        database.execute("UPDATE fleet SET revision = revision + 1")
        database.executemany("INSERT INTO records SELECT 'nodes', ?, revision, 0, ? FROM fleet", rows)


def test_ten_thousand_nodes(hub, network, page):
    hub.stop()
    stock(hub, 10_000)
    hub.start(prefix=network.prefix)
    page.goto(HUB)
    sign_in(page, hub.tokens["ops"])
    expect(page.locator("#map a")).to_have_count(10_000)
    hub.node("gpu09999", labels={CLIQUE: "rack.555"}).tell(fault())
    expect(cell(page, "gpu09999")).to_have_class("mark unhealthy")
    page.locator('[data-find="is:unhealthy"]').click()
    expect(page.locator("#found")).to_have_text("1 of 10,000 shown")
    expect(cell(page, "gpu09999")).to_be_in_viewport()

    scattered = ",".join(f"gpu{number:05}" for number in range(0, 10_000, 2))  # too long for an address
    page.goto(f"{HUB}/differences")
    page.locator("#search").fill(scattered)
    page.keyboard.press("Enter")
    expect(page.locator("#found")).to_have_text("5,000 of 10,000 shown")
    page.locator("#results .copy").click()
    assert hosts.expand(paste(page)) == scattered.split(",")
    page.keyboard.press("Escape")
    expect(page.locator("#found")).to_be_empty()
    cell(page, "gpu08000").click()
    expect(page.locator("h1")).to_contain_text("gpu08000")
    page.go_back()
    expect(cell(page, "gpu08000")).to_be_focused()
    expect(cell(page, "gpu08000")).to_be_in_viewport()


def test_the_demo(network, page):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    demo = network.start(sys.executable, CHECKOUT / "tools/demo_fleet.py", "--no-browser", **pipes)
    page.goto(next(line.strip() for line in demo.stdout if "http://" in line).replace("127.0.0.1", PLAIN_HOST))
    expect(page.locator(".notice")).to_have_text("Simulated fleet")
    expect(page.locator("#map a")).to_have_count(360)
    expect(page.locator("#incidents")).to_contain_text("gpu[127-137]")
    expect(page.locator("#lemons")).to_contain_text("gpu042")
    assert page.evaluate("[isSecureContext, typeof navigator.clipboard]") == [False, "undefined"]
    page.locator("#said").evaluate(KEEP_FIRST_TEXT)
    page.locator("#incidents article", has_text="xid-74").get_by_role("button", name="Copy the host list").click()
    expect(page.locator("#said")).to_have_attribute("data-first", "Copied")
    assert paste(page) == "gpu[127-137]"
    page.get_by_text("28 days", exact=True).click()
    expect(page.locator("figure:visible")).to_contain_text("28 days ago")
    demo.send_signal(signal.SIGINT)
    assert (demo.communicate(timeout=60)[1], demo.returncode) == ("", 0)

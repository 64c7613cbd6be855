"""Chromium in a network of its own, with only a hub on it. A test file imports the fixtures that it needs."""

import shlex

import pytest
from agents import nodevet
from peers.programs import program
from peers.sandbox import Sandbox
from playwright.sync_api import expect, sync_playwright

HUB = "https://127.0.0.1:7443"
PLAIN_HOST = "hub"  # a name of 127.0.0.1 that, over HTTP, is no secure context
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def network():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def browser(network, tmp_path_factory):
    script = tmp_path_factory.mktemp("browser") / "chromium"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([*network.prefix, program("chromium")])} "$@"\n')
    script.chmod(0o755)
    options = [
        "--disable-background-networking",
        "--no-proxy-server",
        f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=script, args=options)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A script's error, a dialog, a breach of the content policy or a request to another host fails the test."""
    with browser.new_context(ignore_https_errors=True, viewport={"width": 1440, "height": 1000}) as context:
        context.set_default_timeout(60_000)
        page, wrongs, ours = context.new_page(), [], ("https://127.0.0.1:", f"http://{PLAIN_HOST}:")
        page.on("pageerror", lambda error: wrongs.append(error))
        page.on("dialog", lambda dialog: (wrongs.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and wrongs.append(line.text))
        page.on("request", lambda request: request.url.startswith(ours) or wrongs.append(request.url))
        yield page
    assert not wrongs


def start_with_tls(hub, network, **options):
    """Starts a hub at `HUB`, and gives it `tokens`."""
    keys = hub.folder / "keys"
    made = nodevet("hub", "credentials", keys, "--hub", "127.0.0.1", "--operator", "ops", "--fleet-token")
    assert made.returncode == 0
    hub.tokens = {name: (keys / f"tokens/{name}.token").read_text().strip() for name in ("ops", "fleet")}
    options |= {"listen": "127.0.0.1:7443", "credentials": keys / "hub"}
    return hub.start(prefix=network.prefix, **{"silent_after": "1h"} | options)


def cell(page, name):
    return page.locator(f'#map a[href="/nodes/{name}"]')


def paste(page):
    """What the clipboard holds, as a person would find out."""
    page.keyboard.press("/")
    page.keyboard.press("Control+v")
    return page.locator("#search").input_value()

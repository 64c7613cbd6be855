"""Set-ups in which `hq worker stop` can't work."""

import json

import pytest
from agents import until

WORKER, CLIENT = ({part: {"host": "head", "port": 7, "secret_key": None}} for part in ("worker", "client"))
WARNING = "without a client's access only a signal can stop this worker"


def give_access(folder, parts):
    folder.mkdir(exist_ok=True)
    (folder / "access.json").write_text(json.dumps({"version": "v0.26.2", **parts}))


def leaves(node):
    """How many requests it made, and whether it came to a signal."""
    node.health.fail()
    assert node.wrapper.wait(30) == 75
    return node.stops, node.has("crashed")


def start(node, *options):
    return node.start("--every=0.1s", "--stop-timeout=1h", *options)


@pytest.mark.parametrize("folder", [".", "hq-current"])
def test_a_worker_only_file_is_named_at_the_start_and_no_request_is_made(node, folder):
    give_access(node.folder / folder, WORKER)
    start(node).says(f"is for workers only; {WARNING}")
    assert leaves(node) == (0, True)


def test_a_clients_folder_serves_the_stop_and_not_the_worker(node):
    give_access(node.folder, WORKER)
    give_access(client := node.folder / "client", CLIENT)
    assert leaves(start(node, "--client-dir", client)) == (1, False)
    calls = (node.folder / "calls").read_text().splitlines()
    assert (calls[0], calls[-1]) == ("--output-mode json worker start", f"--server-dir {client} worker stop 7")
    assert WARNING not in node.log


@pytest.mark.parametrize("mended", [False, True])
def test_a_port_that_was_closed_at_the_start_gets_one_try(node, mended):
    (node.folder / "info").write_text('{"error": "HQ server head:7 is unreachable"}')
    node.flag(*[] if mended else ["stop-fails"])
    start(node).says(f"is unreachable; {WARNING}")
    assert leaves(node) == (1, not mended)


def test_requests_that_keep_failing_are_given_up(node):
    node.flag("stop-fails")
    assert leaves(start(node)) == (3, True)


@pytest.mark.parametrize("shown", [[], [{"id": 7, "configuration": {"listen_address": "elsewhere:1"}}]])
def test_another_servers_worker_is_not_stopped(node, shown):
    (node.folder / "info").write_text(json.dumps(shown))
    start(node).says("leads to another server")
    assert leaves(node) == (0, True)


def test_nor_is_one_of_a_server_that_was_started_since(node):
    give_access(node.folder, WORKER | CLIENT)
    start(node)
    until(lambda: "worker info" in (node.folder / "calls").read_text(), "the try of the access")
    give_access(node.folder, WORKER | {"client": CLIENT["client"] | {"port": 8}})
    assert leaves(node) == (0, True)


def test_the_watchdog_makes_no_futile_request_either(node):
    give_access(node.folder, WORKER)
    start(node).says(WARNING)
    node.wrapper.kill()
    until(lambda: node.has("crashed"), "the signal", 20)
    assert node.stops == 0

"""What the page's search finds, and what a guest may not see. tests/peers/test_page_operator.py has a browser."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from floods import NOBODY, as_root
from hubs import Hub, ask, fault
from page_fleet import LONG_NAME, NOTE, add_note, populate

from nodevet.config.hosts import fold

# The user may not be able to read this Python, so everything is loaded first.
AS_NOBODY = f"""
import encodings.idna, os, sys
from pathlib import Path
from hubs import Hub, ask
hub = Hub(Path(sys.argv[1]))
os.setuid({NOBODY})
for path in sys.argv[2:]:
    print(ask(hub, path)[2] if path.startswith("/") else ask(hub, "/page/search", path)[2])
"""


@pytest.fixture(scope="module")
def fleet():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # a busy disk would look like an outage
        Path(folder).chmod(0o755)
        hub = Hub(Path(folder))
        try:
            hub.nodes = populate(hub.start(silent_after="1h", at_once=1))
            add_note(hub, "gpu33", "had Xid 63 twice")
            yield hub
        finally:
            hub.close()


def search(hub, text):
    return json.loads(ask(hub, "/page/search", text if isinstance(text, bytes) else text.encode())[2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff GPU03\u200b\u00a0\r\n", "gpu03"),
        ("gpu03.cluster.example.org.", "gpu03"),
        pytest.param(LONG_NAME.partition(".")[0], LONG_NAME, id="without its domain"),
        ("gpu3", "gpu[30-38]"),
        ("gpu*5", "gpu[05,15,25,35]"),
        ("gpu01 gpu02\ngpu04", "gpu[01-02,04]"),
        ("gpu01 gpu77", "gpu01"),
        ("'gpu[01-02, 04], gpu09'", "gpu[01-02,04,09]"),
        ("gpu[0-1][1-2].example.org", "gpu[01-02,11-12]"),
        ("gpu[01-09/4]", "gpu[01,05,09]"),
        ("@incident-2", "gpu[14-16,18]"),
        ("@all xid-74", "gpu[14-16,18]"),
        ("gpu[10-15] is:unhealthy", "gpu[14-15]"),
        ("xid-13", "gpu07"),  # its second fault, and not gpu08's xid-137
        ("Xid 79", "gpu07"),
        ("Xid 63 twice", "gpu33"),  # a note
        ("gpu[01-02]: gpu04;", "gpu[01-02,04]"),
        ("1652900000012", "gpu12"),
        ("1652900000009", "gpu10"),  # it has moved
        ("GPU-0000000C-AAAA", "gpu12"),
        ("fans, OPS-1042", "gpu07"),
        ("is:odd", "gpu05"),
        ("is:different rack.0", "gpu05"),
        ("is:capped", "gpu[21-22]"),
    ],
)
def test_what_a_search_finds(fleet, text, expected):
    assert fold(search(fleet, text)["names"]) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("<blink>", "Nothing matches “&lt;blink&gt;”"),
        ("gpu[", "Not a host list"),
        ("gpu[1-999999999]", "at most 200,000 nodes"),
        ("cpu[1-3]", "cpu[1-3]</code>"),
        ("gpu01 xid-79", "Nothing matches"),
        ("@incident-x", "Nothing matches"),
        ("incident 1", "What became of incident 1"),
        ("scrap", "has left the fleet"),
        (",", "Nothing matches"),
        (b"\xff\x00(", "Nothing matches"),
        pytest.param("x" * 300_000, "A search may have", id="too long"),
    ],
)
def test_a_search_that_finds_no_node_says_so(fleet, text, said):
    answer = search(fleet, text)
    assert not answer["names"] and said in answer["html"]


def test_addresses_lead_somewhere(fleet):
    for path, then in {
        "/nodes/GPU03.example.org": "/nodes/gpu03",
        "/nodes/": "/",
        "/search?q=+gpu03+": "/nodes/gpu03",
        "/search?q=1652900000010": "/gpus/1652900000010",
        "/search?q=//a+b": "/?q=%2F%2Fa%20b",
    }.items():
        assert ask(fleet, path)[1]["location"] == then
    for path in (
        "/nodes/a/b",
        "/gpus/%3Cblink%3E",
        "/gpus/",
        "/incidents/9",
        "/incidents/%C2%B2",
        "/incidents/" + "9" * 999,
    ):
        code, _, text = ask(fleet, path)
        assert code == 404 and "<blink>" not in text and 'href="/' in text.partition("<main")[2]


def test_a_node_says_that_the_limit_holds_its_repair_back(fleet):
    fleet.nodes[38].tell(fault("xid-120"))
    assert not fleet.nodes[38].permit()
    assert "held back: the limit of 1 at once is reached" in ask(fleet, "/nodes/gpu07")[2]
    assert not any("held back" in ask(fleet, f"/nodes/{name}")[2] for name in ("gpu38", "gpu01"))


@as_root
def test_a_guest_sees_and_finds_no_notes(fleet):
    fleet.command("pause", reason="sold to a friend")
    paths = "/nodes/gpu07", "/nodes/retired1", "/page/news", "/differences", "/incidents/2", "xid-79", "is:noted"
    assert all(NOTE in ask(fleet, path)[2] for path in ("/nodes/gpu07", "/page/news"))
    env, command = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, [sys.executable, "-c", AS_NOBODY]
    shown = subprocess.check_output([*command, fleet.folder, *paths, "rattle", "scrap"], text=True, env=env)
    fleet.command("resume")
    assert "Repairs are paused" in shown and "OPS-1042" not in shown and "sold" not in shown
    assert all("Nothing matches" in line for line in shown.splitlines()[-3:])

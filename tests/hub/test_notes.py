"""Operators' notes on nodes."""

import json
import os
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from agents import until
from hubs import ask, fault

from nodevet.api.fleet import CLIQUE, NoteRequest
from nodevet.cli.fleet_output import note_lines
from nodevet.errors import BadInput
from nodevet.hub import notes
from nodevet.hub.storage import Transaction, View


def add(hub, hosts, text):
    return hub.client.change_notes(NoteRequest(hosts=hosts, text=text))


def noted(hub):
    return [(each.hosts, each.text) for each in hub.client.notes().notes]


def change(view, names, **request):
    tx = Transaction(view, {}, None, datetime.now(UTC))
    receipt = notes.change_notes(tx, names, NoteRequest(**request), "ops")
    view.apply(tx.changes)
    return receipt


def test_a_note_stays_with_its_node(hub):
    first, _ = hub.start().node("gpu1", faults=[fault()]), hub.node("gpu2")
    assert add(hub, "gpu[1-2]", "OPS-1").done == "gpu[1-2]"
    assert add(hub, "gpu1", "OPS-1").unchanged == "gpu1"
    add(hub, "gpu2", "fan swapped")
    first.tell()
    assert not first.orders
    assert [each.hosts for each in hub.status().notes] == ["gpu2", "gpu[1-2]"]
    hub.command("forget", hosts="gpu2")
    assert [each.hosts for each in hub.status().notes] == ["gpu1"]
    hub.stop(signal.SIGKILL)
    assert noted(hub.start()) == [("gpu[1-2]", "OPS-1"), ("gpu2", "fan swapped")]
    hub.node("gpu2")
    assert [each.hosts for each in hub.status().notes] == ["gpu2", "gpu[1-2]"]
    assert [note.text for note in hub.status().nodes[1].notes] == ["OPS-1", "fan swapped"]


def test_only_the_hubs_user_can_read_the_database_even_in_an_open_folder(lite_hub):
    lite_hub.state_dir.mkdir(0o755)
    for _ in ("a new one", "one that a killed hub left open to all"):
        lite_hub.start()
        modes = {path.name: path.stat().st_mode & 0o777 for path in lite_hub.state_dir.glob("hub.db*")}
        assert modes == dict.fromkeys(("hub.db", "hub.db-wal", "hub.db-shm", "hub.db.lock"), 0o600)
        lite_hub.stop(signal.SIGKILL)
        for name in ("hub.db", "hub.db-wal", "hub.db-shm"):
            (lite_hub.state_dir / name).chmod(0o644)


def test_notes_outlast_a_lost_database(lite_hub):
    lite_hub.start().node("gpu1")
    add(lite_hub, "gpu1", "OPS-1")
    shutil.rmtree(lite_hub.state_dir.rename(lite_hub.state_dir.with_name("gone")))  # the hub makes it anew at once
    until(lambda: lite_hub.status().history_lost, "the hub to write its state back")
    lite_hub.stop()
    assert noted(lite_hub.start()) == [("gpu1", "OPS-1")]


def test_the_commands_show_a_note_as_text(lite_hub):
    hub = lite_hub.start()
    hub.node("gpu1", labels={CLIQUE: "a.1"})
    in_ascii = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    assert hub.cli("note", "GPU1", "\ufeff[red]OPS-7\x1b[2J\r\n\udcffé", env=in_ascii).stdout == "done: gpu1\n"
    for command in (["note", "gpu1"], ["status"], ["status", "--node", "gpu1"], ["cliques"]):
        assert ": [red]OPS-7 é (" in hub.cli(*command).stdout, command
    history = json.loads(hub.cli("history", "--node", "gpu1", "--json").stdout)
    assert history["notes"][0]["text"] == history["events"][-1]["message"] == "[red]OPS-7 é"
    assert json.loads(ask(hub, "/api/v1/cliques")[2])["notes"][0]["by"] == history["events"][-1]["by"] != ""
    blank = hub.cli("note", "gpu1", "--remove", "")
    assert (blank.returncode, len(noted(hub))) == (2, 1) and "must not be blank" in blank.stderr
    with pytest.raises(BadInput, match="no node named gpu9"):
        hub.client.notes("gpu1,gpu9")
    with pytest.raises(BadInput, match="not a host list"):
        hub.client.status("\udcff")
    with pytest.raises(BadInput, match="not UTF-8"):
        hub.command("pause", reason="\udcff")
    hub.command("forget", hosts="gpu1")
    assert hub.cli("note", "gpu1", "--remove-all").stdout == "removed 1 note\ndone: gpu1\n"


@pytest.mark.skipif(os.geteuid(), reason="needs root, to be another user")
def test_a_guest_reads_no_note_and_writes_none(lite_hub):
    lite_hub.start().node("gpu1", faults=[fault()], labels={CLIQUE: "a.1"})
    add(lite_hub, "gpu1", "SECRET one")
    add(lite_hub, "gpu1", "SECRET two")
    lite_hub.client.change_notes(NoteRequest(hosts="gpu1", remove="two"))
    paths = [f"/api/v1/{path}" for path in ("status", "status?hosts=gpu1", "history", "lemons", "cliques", "notes")]
    script = f"""
import os, encodings.idna, json
from hubs import Hub, ask
from pathlib import Path
hub = Hub(Path({str(lite_hub.folder)!r}))
os.setuid(65534)
answers = [ask(hub, path) for path in {[*paths, "/metrics", "/nodes/gpu1", "/page/news"]!r}]
answers.append(ask(hub, "/api/v1/notes", '{{"hosts": "gpu1", "remove": "one"}}'))
print(json.dumps([answer[::2] for answer in answers]))
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, env=env).stdout
    assert [status for status, _ in json.loads(said)] == [200, 200, 200, 200, 200, 403, 200, 200, 200, 403]
    assert "SECRET" not in said and "note-removed" not in said
    assert noted(lite_hub) == [("gpu1", "SECRET one")]


def test_removing_a_ticket_spares_one_whose_id_only_contains_it():
    view, others = View(), ["DEV-OPS-1", "OPS-1.5", "OPS-1-2 is open"]
    for text in (*others, "https://tickets.example.org/OPS-1", "OPS-1 - a fan"):
        change(view, ["a"], text=text)
    change(view, ["a"], remove="OPS-1")
    assert [note.text for note in view[notes.NOTES]["a"]] == others


def test_removing_matches_whole_words():
    view = View()
    for text in ("see OPS-1.", "OPS-12", "a (b)*"):
        change(view, ["a", "b"], text=text)
    assert change(view, ["a"], remove="ops-1").message == "removed 1 note"
    assert change(view, ["a", "b"], remove=".*").unchanged == "a,b"
    change(view, ["a"], remove="(b)*")
    assert [note.text for note in view[notes.NOTES]["a"]] == ["OPS-12"]
    assert change(view, ["a", "b"], remove_all=True).done == "a,b" and not view[notes.NOTES]


@pytest.mark.parametrize(
    ("request_", "problem"),
    [
        ({}, "only one of these"),
        ({"text": "x", "remove_all": True}, "only one of these"),
        ({"text": " \x07"}, "blank"),
        ({"remove": " "}, "blank"),
        ({"text": "x" * 1001}, "1,000 characters"),
        ({"text": "one more"}, "remove one from full"),
    ],
)
def test_bad_requests(request_, problem):
    view = View()
    for number in range(notes.MAX_ON_A_NODE):
        change(view, ["full"], text=str(number))
    with pytest.raises(BadInput, match=problem):
        change(view, ["empty", "full"], **request_)


def test_the_fleet_has_a_limit():
    with pytest.raises(BadInput, match="all nodes together"):
        change(View(), [f"n{number}" for number in range(20_001)], text="x" * 1000)


def test_many_notes_do_not_flood_the_status():
    view = View()
    for number in range(300):
        change(view, [f"n{number}"], text=f"ticket {number}")
    change(view, [f"n{number}" for number in range(0, 2000, 2)], text="firmware")
    groups = notes.group_notes(view, view[notes.NOTES])
    shown = notes.most_relevant(view, groups, ["n1"])
    lines = note_lines(shown, len(groups) - len(shown))
    assert [line.partition(" (")[0] for line in lines[:2]] == ["Note on n1: ticket 1", "Note on 1000 nodes: firmware"]
    assert (len(shown), len(lines)) == (100, 11) and lines[-1].startswith("291 more notes")

"""`fleet report`, against histories that were added up by hand."""

import csv
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import sqlalchemy as sa
from agents import until
from histories import BASE, GPUS, HOUR, action, at, gpus, lasting, lost, of_fault, report, row, store, write
from hubs import ask, fault
from msgspec.structs import astuple

from nodevet.api.fleet import NoteRequest
from nodevet.api.report import FleetReport, to_csv
from nodevet.hub.report import index
from nodevet.hub.report.marks import Mark, MarkKind
from nodevet.hub.report.reporter import _public_cause
from nodevet.hub.storage import tables

JOINS = 0, action("started")
OPENS, CLEARS = of_fault("opened"), of_fault("cleared")
MOUNT = {"code": "hung", "check": "scratch", "subject": "node"}
HUNG, MOUNTED = of_fault("opened", **MOUNT), of_fault("cleared", **MOUNT)
SILENT, HEARD = action("silent"), action("heard")
BOOTS, PASSES, MAINTAINED = action("boot"), action("first-pass"), action("maintenance-end")


def maintenance(hour, **more):
    return action("maintenance", f"in maintenance {lasting(hour * HOUR)}: until later", **more)


def silence(what, hour):
    return action("silence", f"silenced {what} {lasting(hour * HOUR)}: a on b", check="kernel")


def job(name, **more):
    return {"type": "job", "job": name, "user": "uid 7", "by": "uid 0", "status": 1, "culprit": "node"} | more


# A node's events by the hour, and the hours that it loses between 0 and 100.
CASES = {
    "clipped": ([(-400, OPENS), (3, CLEARS), (95, HUNG), (200, MOUNTED)], {"xid-79": 3, "scratch hung": 5}),
    "overlap": ([(1, OPENS), (2, HUNG), (4, CLEARS), (9, MOUNTED)], {"xid-79": 3, "scratch hung": 5}),
    "harmless": (
        [
            (1, OPENS | {"observed": True}),
            (2, HUNG | {"severity": "warning"}),
            (3, of_fault("opened", "x", silenced=True)),
        ],
        {},
    ),
    "severity": (
        [
            (1, HUNG | {"severity": "warning"}),
            (2, HUNG | {"type": "changed", "was": "warning"}),
            (5, HUNG | {"type": "changed", "severity": "warning"}),
        ],
        {"scratch hung": 3},
    ),
    "silence-ended": (
        [
            *((1, OPENS), (2, silence("kernel", 50))),
            *((6, action("unsilence", "ended the silence of kernel: x", check="kernel")), (8, CLEARS)),
        ],
        {"xid-79": 3},
    ),
    "silence-runs-out": ([(1, OPENS), (2, silence("kernel", 6)), (8, CLEARS)], {"xid-79": 3}),
    "silence-of-others": (
        [
            *((1, OPENS), (2, silence("xid-119 of kernel", 50)), (3, silence(f"kernel on {GPUS[1]}", 50))),
            *((4, silence(f"xid-79 of kernel on {GPUS[0]}", 50)), (8, CLEARS)),
        ],
        {"xid-79": 3},
    ),
    "renamed": (
        [
            *((1, HUNG), (2, action("renamed", "the check scratch is now named fs", check="fs"))),
            (4, MOUNTED | {"check": "fs"}),
        ],
        {"scratch hung": 3},
    ),
    "capped": ([(1, HUNG), (1.0005, action("capped")), (6, action("uncapped")), (9, MOUNTED)], {"scratch hung": 3}),
    "two-checks": ([(1, OPENS), (4, CLEARS | {"check": "gpu"})], {"xid-79": 3}),
    "retired": ([(1, HUNG), (4, HUNG | {"type": "retired"})], {"scratch hung": 3}),
    "maintenance": (
        [
            (1, maintenance(9)),
            (2, SILENT),
            (3, BOOTS),
            (3, HEARD),
            (3, HUNG),
            (4, MAINTAINED),
            (5, PASSES),
            (7, MOUNTED),
        ],
        {"maintenance": 3, "scratch hung": 3},
    ),
    "mending": (
        [(1, OPENS), (2, maintenance(9)), (4, CLEARS), (6, MAINTAINED), (7, PASSES)],
        {"xid-79": 3, "maintenance": 3},
    ),
    "never-back": ([(1, maintenance(9)), (2, SILENT)], {"maintenance": 8, "silent": 91}),
    "reservation": ([(1, maintenance(9, by="slurm")), (5, MAINTAINED)], {}),
    "tests": (
        [
            *((1, action("hold", "the node is held for a test: burn-in")), (3, action("hold-end"))),
            *((5, action("hold", "the node is held for a test that gives way to jobs")), (9, action("hold-end"))),
        ],
        {"test": 2},
    ),
    "crash": ([(1, SILENT), (3, BOOTS), (4, HEARD), (5, PASSES)], {"silent": 3, "starting": 1}),
    "new-store": ([(1, OPENS), (4, action("started", id=1))], {"xid-79": 3}),
    "forgotten": ([(1, OPENS), (2, SILENT), (4, action("forgotten"))], {"xid-79": 3}),
}


def test_each_kind_of_history(hub):
    hub.start()
    store(hub, **{name: [(-500, action("started")), *events] for name, (events, _) in CASES.items()})
    assert {name: lost(report(hub, hosts=name)) for name in CASES} == {
        name: hours for name, (_, hours) in CASES.items()
    }

    whole = report(hub)
    assert whole.capacity.node_hours == 100 * (len(CASES) - 1) + 4
    assert whole.lost.node_hours == pytest.approx(sum(sum(hours.values()) for _, hours in CASES.values()))
    assert (whole.planned.node_hours, whole.worst_nodes[0].node, whole.caveats) == (16, "never-back", ())
    assert whole.availability == pytest.approx(1 - whole.lost.node_hours / whole.capacity.node_hours)

    # A node's events come late, and with a clock that is an hour ahead.
    store(hub, crash=[(0.5, OPENS), (3, CLEARS)])
    write(hub, tables.events.insert(), [row("crash", 20 * HOUR, maintenance(23), skew=HOUR)])
    assert lost(report(hub, hosts="crash")) == {"xid-79": 2.5, "silent": 1, "starting": 1, "maintenance": 2}

    # No hub ran from hour 10 to hour 40.
    slots = [{"time": BASE + slot, "counts": "{}"} for slot in range(0, 101 * HOUR, 300) if not 10 <= slot / HOUR < 40]
    write(hub, tables.samples.insert(), slots)
    assert lost(report(hub, hosts="never-back")) == {"maintenance": 8, "silent": 61}


def test_gpus_repairs_jobs_and_all_forms_of_output(lite_hub):
    hub, hostile = lite_hub.start(), '=cmd|"x";@a,\x1b[2J<b>'
    for name in ("gpu1", "gpu2", "gpu3"):
        hub.node(name, gpus=gpus()).tell(gpus=gpus(7))  # each has lost a GPU from its list
    bad = [of_fault("opened", "xid-48", subject=GPUS[number], scope="device") for number in (1, 2)]
    good = [each | {"type": "cleared"} for each in bad]
    requeued, guard = action("slurm-evicted", "requeued job 7: kernel: x"), {"by": "guest uid 7"}
    store(
        hub,
        gpu1=[JOINS, (10, bad[0]), (12, bad[1]), (13, HUNG), (14, MOUNTED), (16, good[0]), (20, good[1])],
        gpu2=[JOINS, (1, OPENS), (2, CLEARS), (2, OPENS), (3, CLEARS), (96, OPENS), (110, CLEARS)],
        gpu3=[(50, action("started")), (60, HUNG | {"check": hostile}), (61, MOUNTED | {"check": hostile})],
    )
    store(
        hub,
        gpu1=[(11, requeued), (11, job("7")), (12, job("8", **guard)), (13, job("9")), (14, job("10", culprit="job"))],
        gpu2=[(2, requeued), (2, job("8")), (2, job("9")), (2, action("job-refused", job="11")), (101, job("12"))],
        gpu3=[
            (70, action("kubernetes-evicted", "evicted pod ml/a: kernel: x")),
            (71, job("13", status=0, culprit=None)),
        ],
    )
    hub.client.change_notes(NoteRequest(hosts="gpu1", text="+ticket 7"))

    answer = report(hub)
    assert astuple(answer.capacity) == (250, 2000, 0)
    costs = {each.cause: astuple(each)[:3] for each in answer.causes}
    assert (costs["xid-48"], costs["scratch hung"], costs["xid-79"]) == ((10, 14, 60), (0, 6, 0), (6, 48, 0))
    assert (astuple(answer.lost), answer.gpu_availability) == ((17, 76, 60), 1 - 76 / 2000)
    assert astuple(answer.repairs) == (3, 2 * HOUR, 10 * HOUR, 1, 4 * HOUR)
    assert astuple(answer.jobs) == (1, 1, 1, 1, 4, 1)
    assert [(each.node, each.outages, each.cause) for each in answer.worst_nodes[:2]] == [
        ("gpu1", 1, "xid-48"),
        ("gpu2", 2, "xid-79"),
    ]

    period = "--since", at(0).isoformat(), "--until", at(100 * HOUR).isoformat()
    table = hub.cli("report", *period).stdout
    for words in ("Availability: 93.200% of 250.00 node-hours", "median 2h00m, p90 10h00m", "note: +ticket 7"):
        assert words in table
    assert "\x1b" not in table
    assert json.loads(hub.cli("report", *period, "--node", "gpu[2-3]", "--json").stdout)["lost"]["node_hours"] == 7
    text = hub.cli("report", *period, "--csv").stdout
    head, *rows = csv.reader(io.StringIO(text))
    assert {len(each) for each in rows} == {len(head)}
    assert not [cell for each in rows for cell in each if cell.startswith(tuple("=+-@"))]
    assert sum(float(each[head.index("node_hours")]) for each in rows if each[2] == "cause") == 17
    assert "'+ticket 7" in text

    query = f"?since={BASE}&until={BASE + 100 * HOUR}"
    assert ask(hub, f"/report.csv{query}")[2] == f"\ufeff{text}" == f"\ufeff{to_csv(answer)}"
    refused = ask(hub, "/report?since=2026-03-01T00:00&until=2026-04-01T12:30&hosts=typo")[2]
    assert 'value="2026-03-01T00:00"' in refused and 'value="2026-04-01T12:30"' in refused  # the form keeps them
    status, headers, page = ask(hub, f"/report{query}")
    assert (status, "<b>93.200%" in page, "&lt;b&gt;" in page) == (200, True, True)
    assert headers["content-security-policy"] == ask(hub, "/")[1]["content-security-policy"]
    for wrong in ("since=soon", "since=1h&until=2h", "since=2999-01-01", "since=0001-01-02", "hosts=gpu9", "hosts=a["):
        assert [ask(hub, f"{path}?{wrong}")[0] for path in ("/api/v1/report", "/report", "/report.csv")] == [400] * 3
    assert report(hub, -9, -8).availability is None
    assert report(hub, -9, 1).caveats[0].startswith("nothing is known of these nodes before")


@pytest.mark.skipif(os.geteuid(), reason="needs root, to be another user")
def test_a_guest_sees_no_notes(lite_hub):
    hub = lite_hub.start()
    hub.node("gpu1", faults=[fault(ago=60)]).record(action("started", time=at(0)), job("SECRET", user="SECRET"))
    hub.client.change_notes(NoteRequest(hosts="gpu1", text="SECRET"))
    paths = "/api/v1/report", "/report", "/report.csv"
    assert [ask(hub, path)[2].count("SECRET") for path in paths] == [1, 1, 1]
    script = f"""
import os, socket
os.setuid(65534)
for path in {paths!r}:
    with socket.socket(socket.AF_UNIX) as link:
        link.connect({str(hub.socket)!r})
        link.sendall(f"GET {{path}} HTTP/1.1\\r\\nHost: hub\\r\\nConnection: close\\r\\n\\r\\n".encode())
        print(ascii(link.makefile("rb").read()))
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert [("gpu1" in each, "SECRET" in each) for each in said] == [(True, False)] * 3


def test_a_guest_sees_no_arguments_in_the_names_of_old_checks():
    assert _public_cause("nhc.cmd_output-secret nhc-cmd") == "nhc nhc-cmd"
    assert _public_cause("scratch mount:/a hung") == "scratch mount:/a hung"


def test_the_verdict_makes_up_for_what_no_event_tells(lite_hub):
    hub = lite_hub.start()

    def now(name):
        return hub.client.get("report", FleetReport, hosts=name)

    hub.node("untold", faults=[fault(ago=2 * HOUR)]).record(action("started", time=at(0)))
    assert (lost(now("untold")), now("untold").repairs.open) == ({"xid-79": 2}, 1)

    node = hub.node("mended", faults=[fault(ago=3 * HOUR)])
    node.tell()
    assert (lost(now("mended")), now("mended").repairs.open) == ({"xid-79": 3}, 0)
    began = node.now() - timedelta(hours=3)
    node.record(
        *(
            each | {"subject": fault()["subject"], "time": began + timedelta(hours=n)}
            for n, each in enumerate((OPENS, CLEARS))
        )
    )
    assert lost(now("mended")) == {"xid-79": 1}  # the events came after all

    node = hub.node("observed", faults=[fault(subject=GPUS[0])])
    node.record(OPENS | {"time": at(0)})
    node.tell(fault(subject=GPUS[0], observed=True), state="degraded")
    before = now("observed").lost
    node.tell()
    node.record(CLEARS)
    assert (now("observed").lost, now("observed").repairs.count) == (before, 0)
    assert before.node_hours > 400

    node = hub.node("gap")
    node.record(OPENS | {"time": at(0)}, {"type": "gap"})
    assert hub.events("no-faults", node="gap")
    assert (now("gap").repairs.open, now("gap").caveats[-1]) == (0, "some events of gap are lost")

    hub.command("forget", hosts="untold")
    before = now("untold")
    assert (now("untold").capacity, before.repairs.open, round(before.lost.node_hours)) == (before.capacity, 0, 2)
    hub.node("untold")
    assert now("untold").capacity.node_hours > before.capacity.node_hours


def test_a_history_that_was_cut_or_emptied(hub):
    hub.start()
    rows = [row("gpu1", hour * HOUR, fields) for hour, fields in ((-5, OPENS), (10, job("1")), (30, CLEARS))]
    with_times = [each | {"received": each["time"], "seq": seq} for seq, each in enumerate(rows, 1001)]
    write(hub, tables.events.insert(), with_times[1:])  # as 0.1.0 left it, after `history_for`
    answer = report(hub)
    assert (answer.since, lost(answer), answer.capacity.node_hours) == (at(10 * HOUR), {"xid-79": 20}, 90)
    assert "no history from before" in answer.caveats[0]

    for statement in (sa.text("DROP TABLE report_nodes"), sa.text("DELETE FROM report_progress")):
        write(hub, statement)
        assert report(hub) == answer

    write(hub, tables.events.insert(), [row("gpu1", 40 * HOUR, action("reloaded")) | {"seq": 1004}])
    assert report(hub) == answer
    write(hub, tables.events.delete().where(tables.events.c.seq == 1004))
    write(hub, tables.events.insert(), [row("gpu1", 99 * HOUR, HUNG) | {"seq": 1004}])  # SQLite gives a number again
    assert lost(report(hub)) == {"xid-79": 20, "scratch hung": 1}

    write(hub, tables.events.delete())
    assert report(hub).nodes == 0


def test_old_marks_go_but_not_those_of_an_open_fault(monkeypatch):
    kinds = MarkKind.OPEN, MarkKind.CLEAR
    marks = [Mark(10.0 * n, n, kinds[1 - n % 2], 1, "cause", "check", "node", "code") for n in range(1, 100)]
    kept, timeline = index._replay(marks, index.Progress(pruned=1e6))
    assert ([mark.time for mark in kept], [span.start for span in timeline.spans]) == ([10, 990], [990])
    assert (timeline.first, timeline.gaps) == (10, [])

    monkeypatch.setattr(index, "MAX_MARKS", 10)
    kept, timeline = index._replay(marks, index.Progress())
    assert (len(timeline.outages), timeline.gaps) == (5, [900])


def test_the_database_of_the_first_release(lite_hub):
    lite_hub.state_dir.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).parents[1] / "formats/0.1.0/hub.db", lite_hub.state_dir)
    hub = lite_hub.start(history_for="3650d")
    began = datetime(2026, 12, 25, 21, 8, 39, tzinfo=UTC).timestamp()
    if time.time() > began + HOUR:
        answer = hub.client.get(
            "report", FleetReport, since="0", until=str(int(began + HOUR)), hosts="gpu[001-003,005]"
        )
        assert (answer.nodes, lost(answer), answer.repairs.open) == (4, {"xid-74": 3}, 3)
    assert hub.client.get("report", FleetReport, since="0").nodes == 5
    with sqlite3.connect(hub.state_dir / "hub.db") as database:
        assert database.execute("SELECT version_num FROM alembic_version").fetchall() == [("0001",)]


def test_a_real_agent(lite_hub, agent):
    hub, probe = lite_hub.start(), agent.switch(every="0.2s")
    hub.enrol(agent).start()
    probe.fail()
    agent.becomes("unhealthy")
    agent.client.silence("probe", later := datetime.now(UTC) + timedelta(hours=1))
    agent.client.silence("probe", None)
    hub.stop()  # so the rest arrives late
    probe.mend()
    agent.becomes("healthy")
    agent.client.maintenance(later, reason="firmware")
    agent.client.maintenance(None)
    agent.becomes("healthy")
    agent.stop()
    hub.start()
    agent.start()
    until(lambda: len(hub.events("started")) == 2)

    at = {event.code if event.type == "action" else event.type: event.time.timestamp() for event in agent.events()}
    answer = hub.client.get("report", FleetReport)
    seconds = {each.kind: each.node_hours * HOUR for each in answer.causes}
    out = at["silence"] - at["opened"] + at["cleared"] - at["unsilence"]
    assert seconds == pytest.approx({"fault": out, "maintenance": at["first-pass"] - at["maintenance"]}, abs=0.001)
    assert (answer.repairs.count, answer.repairs.open) == (1, 0)

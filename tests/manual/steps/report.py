"""The steps of docs/fleet/report.md."""

from datetime import UTC, datetime, timedelta

from manual.fleet import SLOTS, connect, gpus, start_hub

from nodevet.model import format_utc


def at(hour):
    return datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=hour)


def action(hour, code, message=""):
    return {"type": "action", "code": code, "message": message, "time": at(hour)}


def outage(began, ended, **fields):
    fields |= {"severity": "critical", "scope": "node"}
    return fields | {"type": "opened", "time": at(began)}, fields | {"type": "cleared", "time": at(ended)}


def a_month_of_history(node):
    start_hub(node, history_for="3650d")
    nodes = connect(node, "gpu[001-004]", gpus=gpus())
    for made_up in nodes.values():
        made_up.record(action(-24, "started"))
    opened, cleared = outage(50, 80, check="kernel", subject=SLOTS[3], code="xid-79")
    nodes["gpu001"].record(opened, action(50.01, "slurm-evicted") | {"job": "4711"}, cleared)
    nodes["gpu002"].record(*outage(200, 206, check="scratch", subject="mount:/scratch", code="mount-hung"))
    nodes["gpu003"].record(
        action(300, "maintenance", f"in maintenance until {format_utc(at(310))}: firmware"),
        action(308, "maintenance-end"),
        action(308, "first-pass"),
    )

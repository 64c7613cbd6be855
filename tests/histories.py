"""Histories whose report is known, stored as a hub of 0.1.0 stores them."""

import json
import time
from datetime import UTC, datetime

import msgspec
import sqlalchemy as sa

from nodevet.api.fleet import NodeEvent
from nodevet.api.report import FleetReport
from nodevet.hub.records import NodeRecord
from nodevet.hub.storage import tables
from nodevet.model import Gpu, Verdict, format_utc

HOUR = 3600
BASE = (int(time.time()) // 86400 - 20) * 86400  # the time 0 of a history: a midnight, about 20 days ago
GPUS = [f"gpu:0000:{number:02x}:00" for number in range(8)]


def at(second):
    return datetime.fromtimestamp(BASE + second, UTC)


def lasting(second):
    """An end as a message has it, which is cut to the second."""
    return f"until {format_utc(at(second - 0.001))}"


def of_fault(kind, code="xid-79", **more):
    usual = {"check": "kernel", "subject": GPUS[0], "severity": "critical", "scope": "node"}
    return {"type": kind, "code": code} | usual | more


def action(code, message="", **more):
    return {"type": "action", "code": code, "message": message} | more


def row(node, second, fields, skew=0):
    event = NodeEvent(node=node, time=at(second), **{"id": 2, "message": ""} | fields)
    return {
        "node": node,
        "time": BASE + second,
        "received": time.time(),
        "origin": f"{event.id}@{BASE + second + skew:.6f}",
        "type": event.type,
        "code": event.code,
        "data": msgspec.json.encode(event).decode(),
    }


def write(hub, statement, rows=None):
    url = hub.options["database"].replace("postgresql:", "postgresql+psycopg:") or f"sqlite:///{hub.state_dir}/hub.db"
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.execute(statement, rows)


def store(hub, **nodes):
    """Each node's events are pairs of an hour and the event's fields."""
    rows = [row(node, hour * HOUR, fields) for node, events in nodes.items() for hour, fields in events]
    write(hub, tables.events.insert(), rows)


def gpus(count=8):
    return [Gpu(subject, "healthy") for subject in GPUS[:count]]


def healthy_record(name, since):
    """A row of the table `records`."""
    record = NodeRecord(verdict=Verdict(node=name, state="healthy", gpus=tuple(gpus())), since=since)
    data = json.dumps(msgspec.to_builtins(record))
    return {"shelf": "nodes", "name": name, "revision": 1, "written": time.time(), "data": data}


def report(hub, since=0, until=100, hosts="", unit=HOUR):
    period = {"since": at(since * unit).isoformat(), "until": "" if until is None else at(until * unit).isoformat()}
    return hub.client.get("report", FleetReport, hosts=hosts, **period)


def lost(answer):
    return {each.cause: round(each.node_hours, 2) for each in answer.causes if each.node_hours}

"""The pages of one incident, of one GPU, and of the differences between peers."""

import re
from functools import partial

import sqlalchemy as sa

from nodevet.api.fleet import NodeEvent
from nodevet.api.privacy import public_event
from nodevet.api.wire import from_json
from nodevet.hub import parts
from nodevet.hub.page import render, shared
from nodevet.hub.page.listings import Listing
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import FLEET, Fleet
from nodevet.hub.storage import tables

MAX_EVENTS = 50


async def show_incident(viewer: Viewer, asked: str) -> Listing:
    """An incident that is over is told from the history."""
    number = int(asked) if asked.isascii() and asked.isdecimal() else 0
    existed = 0 < number <= viewer.hub.view[FLEET].get("", Fleet()).incidents
    events = await viewer.read(partial(_read_events, number=number)) if existed else []
    if events and viewer.guest:
        events = [public_event(event) for event in events]
    incident = next((each for each in viewer.incidents() if each.id == number), None)
    merged = re.search(r"part of incident (\d+)", events[0].message) if events else None
    html = _render(viewer, "incident_page", incident, existed, events, merged and merged[1])
    return Listing(f"Incident {asked}", html, found=existed)


async def show_gpu(viewer: Viewer, asked: str) -> Listing:
    """The GPUs of one board may share a serial number, so there may be several."""
    gpus = parts.history_of(viewer.hub.view, asked)
    return Listing(f"GPU {gpus[0].name if gpus else asked}", _render(viewer, "gpu_page", gpus, asked), found=bool(gpus))


async def show_differences(viewer: Viewer, _: str) -> Listing:
    found = shared.fleet_differences(viewer.hub.view, guest=viewer.guest)
    return Listing("Differences", _render(viewer, "differences_page", found))


def _render(viewer: Viewer, name: str, *values: object) -> str:
    with render.showing_notes(viewer.notes):
        return render.panel(name, *values, template="details.html")


def _read_events(connection: sa.Connection, number: int) -> list[NodeEvent]:
    """The hub's own events about this incident, the newest first."""
    table = tables.events
    about = table.c.node == "", table.c.code.startswith("incident"), table.c.data.regexp_match(rf"incident {number}\D")
    query = sa.select(table.c.data).where(*about).order_by(table.c.time.desc(), table.c.seq.desc()).limit(MAX_EVENTS)
    events = (from_json(data, NodeEvent) for data in connection.scalars(query))
    return [event for event in events if re.findall(r"incident (\d+)", event.message)[:1] == [str(number)]]

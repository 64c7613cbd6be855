"""What the page of one node shows."""

import asyncio
import hashlib
import re
import secrets
from functools import partial
from typing import Any

import msgspec

from nodevet.api.insights import GpuHistory, Lemon
from nodevet.errors import StoreError
from nodevet.hub import cliques, differences, history, status
from nodevet.hub.gpu_records import GPU_KEYS, GPU_RECORDS, SeatedGpu
from nodevet.hub.page import held_back, node_measurements, render, shared
from nodevet.hub.page.fleet_spreads import RankedSpreads
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import CONNECTIONS, INCIDENTS, NODES, ORDERS, PERMITS
from nodevet.hub.storage import View
from nodevet.model import Gpu

EVENTS = 100  # in a node's timeline
MAX_GPUS = 128
MAX_SIMILAR = 8  # names, in place of an unknown one
LEMONS_WAIT = 0.7  # seconds; a ranking that takes longer comes with a later answer
_CURSOR_KEY = secrets.token_bytes()  # a cursor sums up what a guest may not read, so guesses must not be testable


async def render_facts(viewer: Viewer, name: str, fleet: RankedSpreads, cursor: str = "") -> tuple[str, str]:
    """Returns a cursor and the node's HTML. The HTML is empty if `cursor` shows that the viewer has it."""
    lemon, view = await _find_lemon(viewer, name), viewer.hub.view
    shown = {"name": name, "notes": viewer.notes.get(name, ()), "lemon": lemon}
    shown |= _describe(viewer, name, fleet) if name in view[NODES] else {"node": None}
    # Each new event comes with a change to one of these.
    state = shown, view[NODES].get(name), view[CONNECTIONS].get(name), view[ORDERS].get(name)
    if (stamp := hashlib.blake2s(msgspec.json.encode(state), digest_size=8, key=_CURSOR_KEY).hexdigest()) == cursor:
        return stamp, ""
    similar = [] if shown["node"] else _similar_names(viewer, name)
    timeline = await viewer.read(partial(history.read_page, nodes=[name], limit=EVENTS, newest_first=True, jobs=False))
    if timeline and viewer.guest:
        timeline = status.public_history(timeline, "")
    with render.showing_notes(viewer.notes):
        html = render.TEMPLATES.get_template("facts.html").render(shown, timeline=timeline, similar=similar)
    return stamp if timeline else "", html


def _describe(viewer: Viewer, name: str, fleet: RankedSpreads) -> dict[str, Any]:
    hub, view = viewer.hub, viewer.hub.view
    node, measured = view[NODES][name], hub.measurements.of_node(name)
    numbers = {each.id for each in view[INCIDENTS].values() if name in each.nodes}
    incidents = viewer.incidents() if numbers else ()
    return {
        "node": status.node_status(node, guest=viewer.guest),
        "unheard": node.silent or node.unconfirmed,
        "capped": not node.silent and node.verdict.is_capped,
        "clique": (clique := cliques.clique_of(view, name)),
        "odd": clique and shared.odd_nodes(view).get(name, ""),
        "differences": differences.differences_of(view, name, guest=viewer.guest),
        "permit": view[PERMITS].get(name),
        "obstructions": held_back.list_obstructions(viewer, name),
        "incidents": [each for each in incidents if each.id in numbers],
        "pasts": [_find_past(view, gpu) for gpu in node.verdict.gpus[:MAX_GPUS]],
        "subjects": node_measurements.list_by_subject(measured, fleet),
        "measured": len(measured),
    }


def _find_past(view: View, gpu: Gpu) -> GpuHistory | None:
    """A GPU's history, without a search of the fleet. None if it has neither a serial number nor a UUID."""
    if not (seated := SeatedGpu.of(gpu)).id:
        return None
    record = view[GPU_RECORDS].get(view[GPU_KEYS].get(seated.id, seated.id))
    return record.history if record else GpuHistory(serial=seated.serial, uuid=seated.uuid, product="", stays=())


async def _find_lemon(viewer: Viewer, name: str) -> tuple[Lemon, int] | None:
    """Why the node is a lemon, and over how many days."""
    try:
        async with asyncio.timeout(LEMONS_WAIT):
            ranking = await viewer.hub.ranker.ranking()
    except (StoreError, TimeoutError):
        return None
    return next(((lemon, ranking.days) for lemon in ranking.lemons if lemon.node == name), None)


def _similar_names(viewer: Viewer, name: str) -> list[str]:
    """The nodes whose names differ from this one only in zeros and punctuation, or that begin alike."""

    def plain(text: str) -> str:
        return re.sub(r"(?<!\d)0+(?=\d)|[_-]", "", text.partition(".")[0])

    names, wanted = sorted(viewer.hub.view[NODES]), plain(name)
    alike = [each for each in names if plain(each) == wanted]
    return (alike or [each for each in names if each.startswith(name[:-1] or name)])[:MAX_SIMILAR]

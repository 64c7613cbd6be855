"""One node's page."""

import asyncio
import zlib
from functools import partial

import msgspec

from nodevet.api.fleet import History
from nodevet.errors import StoreError
from nodevet.hub import cliques, history, status
from nodevet.hub.core import Hub
from nodevet.hub.page.render import TEMPLATES
from nodevet.hub.privacy import public_history
from nodevet.hub.records import CONNECTIONS, INCIDENTS, NODES, ORDERS, PERMITS

EVENTS = 100
TIMELINE_TIMEOUT = 2.0  # seconds, for the timeline


async def render_facts(hub: Hub, name: str, cursor: str = "", *, guest: bool = False) -> tuple[str, str]:
    """Returns a cursor and the node's HTML. The HTML is empty if `cursor` shows that the viewer has it."""
    view = hub.view
    node, permit = view[NODES].get(name), view[PERMITS].get(name)
    incidents = [(each, len(each.nodes)) for each in view[INCIDENTS].values() if name in each.nodes]
    # Each new event comes with a change to one of these.
    conn, orders = view[CONNECTIONS].get(name), view[ORDERS].get(name)
    shown = node, permit, conn, orders, [(each.id, each.agreed_by, size) for each, size in incidents]
    if (stamp := str(zlib.crc32(msgspec.json.encode(shown)))) == cursor:
        return stamp, ""
    clique = node and cliques.clique_of(view, name)
    timeline: History | None = None
    try:
        async with asyncio.timeout(TIMELINE_TIMEOUT):
            query = partial(history.read_page, nodes=[name], limit=EVENTS, newest_first=True, jobs=False)
            timeline = await hub.store.read(query)
    except (StoreError, TimeoutError):
        stamp = ""
    return stamp, TEMPLATES.get_template("facts.html").render(
        name=name,
        node=node and status.node_status(node, guest=guest),
        clique=clique,
        permit=permit,
        incidents=incidents,
        timeline=public_history(timeline, "") if timeline and guest else timeline,
    )

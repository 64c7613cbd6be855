"""Tells two agents with one name from one agent that has come back.

A new stream doesn't end the one before it, if that may still be open. Both are kept, and the node shows the worse
verdict. If the older one then speaks, the names clash. If it ends or stays quiet, the agent had only restarted.
"""

import itertools
from collections.abc import Collection, Sequence
from datetime import timedelta

from msgspec.structs import replace

from nodevet.api.fleet import NAME_CLASH, STATES
from nodevet.hub import history, nodes
from nodevet.hub.records import CONNECTIONS, NODES, AgentStream, NodeConnection, NodeReport
from nodevet.hub.storage import Transaction
from nodevet.model import Event, one_line

MAX_STREAMS = 16  # of one name
RETURNS_WITHIN = timedelta(seconds=16)  # an agent that has lost its stream
CLASH_AFTER = 4  # messages; more than a stream that its agent gave up can still have on the way
GAPS_WITHIN = timedelta(minutes=10)


def add_stream(
    tx: Transaction, name: str, stream: AgentStream, hubs: Collection[str], sessions: Collection[int]
) -> None:
    """Registers an agent's new stream. `hubs` are the other live hubs, and `sessions` this hub's open streams."""
    conn, node = tx[CONNECTIONS].get(name, NodeConnection()), tx[NODES].get(name)
    others = [replace(each, sent=None, messages=0) for each in conn.streams]
    if node and not others and (conn.hub in hubs or conn.session in sessions):
        standing = NodeReport(**{key: getattr(node, key) for key in NodeReport.__struct_fields__})
        others = [AgentStream(session=conn.session, hub=conn.hub, agent=conn.agent, standing=standing, heard=tx.now)]
    if len(others) >= MAX_STREAMS:
        others.remove(min(others, key=lambda each: (each.ended is None, _rank(each))))
    tx[CONNECTIONS][name] = replace(conn, greeted=tx.now.timestamp())
    _store_streams(tx, name, [*others, stream])


def record_message(
    tx: Transaction, name: str, session: int, sent: tuple[float, float], report: NodeReport | None
) -> None:
    """Records a message that follows the hello. `sent` is when each of the two was sent, by the agent's clock."""

    def heard(old: AgentStream) -> AgentStream:
        return replace(old, standing=report or old.standing, heard=tx.now, sent=sent, messages=old.messages + 1)

    if streams := tx[CONNECTIONS][name].streams:
        _store_streams(tx, name, [heard(each) if each.session == session else each for each in streams])
    elif report:
        nodes.apply_report(tx, name, report)


def hold_gap(tx: Transaction, name: str, session: int, gap: Event) -> None:
    """Stores a gap in a node's events, or holds it back while the name may clash.

    An agent that is given another agent's cursor reports a gap that is not real.
    """
    conn = tx[CONNECTIONS][name]
    if not conn.streams:
        history.add_event(tx, name, gap, history.origin_of(gap))
    elif not tx[NODES][name].name_clash:
        streams = tuple(replace(each, gap=gap) if each.session == session else each for each in conn.streams)
        tx[CONNECTIONS][name] = replace(conn, streams=streams)


def drop_dead_streams(
    tx: Transaction, name: str, hub: str, hubs: Collection[str], sessions: Collection[int], timeout: timedelta | None
) -> None:
    """Drops the streams that have ended, or were quiet for longer than `timeout`, if there is one."""
    if not (streams := tx[CONNECTIONS][name].streams):
        return
    clash, kept = tx[NODES][name].name_clash, []
    for stream in streams:
        if stream.hub == hub and stream.session not in sessions and not stream.ended:
            stream = replace(stream, ended=tx.now)
        if timeout and tx.now - stream.heard > timeout * (2 if clash and not stream.ended else 1):
            continue
        if stream.hub != hub and stream.hub not in hubs:
            gone = not clash
        else:  # in a clash it may only be reconnecting, and the node must not flap for that
            gone = stream.ended is not None and (not clash or tx.now - stream.ended > RETURNS_WITHIN)
        if not gone:
            kept.append(stream)
    _store_streams(tx, name, kept or [max(streams, key=_rank)])


def _store_streams(tx: Transaction, name: str, streams: Sequence[AgentStream]) -> None:
    old, newest = tx[NODES].get(name), streams[-1]
    clashed = bool(old and old.name_clash)
    clashes = len(streams) > 1 and (clashed or any(_overlap(*pair) for pair in itertools.combinations(streams, 2)))
    tx[CONNECTIONS][name] = replace(
        tx[CONNECTIONS][name],
        hub=newest.hub,
        session=newest.session,
        agent=newest.agent,
        streams=tuple(replace(each, gap=None) if clashes else each for each in streams) if len(streams) > 1 else (),
    )
    nodes.apply_report(tx, name, max(reversed(streams), key=_rank).standing)
    clash = one_line(f"several agents report as {name}: {_describe_agents(streams)}", 1000) if clashes else ""
    tx[NODES][name] = replace(tx[NODES][name], name_clash=clash)
    if clashes and not clashed:
        history.drop_gaps(tx, name, tx.now - GAPS_WITHIN)
        history.record_action(tx, name, NAME_CLASH, f"name clash: {clash}; give each its own agent.node")
    elif clashed and not clashes:
        history.record_action(tx, name, f"{NAME_CLASH}-ended", f"only one agent reports as {name} now")
    elif len(streams) == 1 and newest.gap:
        history.add_event(tx, name, newest.gap, history.origin_of(newest.gap))


def _overlap(older: AgentStream, newer: AgentStream) -> bool:
    """Whether both were in use at once. The agents' clocks say so soonest, unless they differ by much."""
    if not older.sent or not newer.sent:
        return False
    by_clock = older.sent[1] > newer.sent[0] and newer.sent[1] > older.sent[0]
    return by_clock or min(older.messages, newer.messages) >= CLASH_AFTER


def _rank(stream: AgentStream) -> int:
    return STATES.index(stream.standing.verdict.state)


def _describe_agents(streams: Sequence[AgentStream]) -> str:
    return "; ".join(sorted({each.agent for each in streams if each.agent}))

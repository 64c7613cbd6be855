"""What a node's messages, and its silence, do to the record."""

import contextlib
import math
import random
import re
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from sys import intern

from msgspec.structs import replace

from nodevet.api.fleet import SILENT
from nodevet.hub import history
from nodevet.hub.records import NODES, ORDERS, PERMITS, TIES, Node, Tie, cause_of
from nodevet.hub.storage import Turn
from nodevet.model import Event, Verdict

NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
SKEW = 5.0  # seconds; less may be the message's own delay


class Superseded(Exception):
    """The node has a newer stream, or was found silent or forgotten."""


def greet(turn: Turn, name: str, hub: str) -> Tie:
    turn[TIES][name] = replace(turn[TIES].get(name, Tie()), hub=hub, session=random.getrandbits(53))
    return turn[TIES][name]


def require_session(turn: Turn, name: str, session: int) -> None:
    if turn[TIES].get(name, Tie()).session != session:
        raise Superseded


def skew(behind: float) -> timedelta:
    """What to add to the times of a node whose clock seems so many seconds behind."""
    return timedelta(seconds=round(behind) if SKEW < abs(behind) < 1e12 else 0)


def stand(turn: Turn, name: str, verdict: Verdict, labels: dict[str, str], skew: timedelta, **hello: str) -> None:
    def ours(time: datetime) -> datetime:
        return _shifted(time, skew, turn.now)

    old, labels = turn[NODES].get(name), {intern(key): intern(value) for key, value in labels.items()}
    verdict = replace(
        verdict,
        node=name,
        # Most of a node's words are the same on every node, and are held once.
        checks=tuple(
            replace(check, name=intern(check.name), duration_ms=_finite(check.duration_ms)) for check in verdict.checks
        ),
        gpus=tuple(replace(gpu, subject=intern(gpu.subject), product=intern(gpu.product)) for gpu in verdict.gpus),
        faults=tuple(replace(f, since=min(ours(f.since), turn.now), evidence="") for f in verdict.faults),
        silences=tuple(replace(silence, until=ours(silence.until)) for silence in verdict.silences),
        maintenance=verdict.maintenance and replace(verdict.maintenance, until=ours(verdict.maintenance.until)),
    )
    causes = {cause_of(fault): fault.since for fault in verdict.faults if fault.stops_work}
    causes |= {cause: since for cause, since in (old.causes if old else {}).items() if cause in causes}
    node = replace(old or Node(verdict=verdict, since=turn.now), verdict=verdict, silent=False, causes=causes, **hello)
    # An agent that has just started has no labels yet.
    node = replace(node, labels=labels or (node.labels if verdict.waiting_for else {}))
    if verdict.maintenance:
        node = replace(node, maintenance=verdict.maintenance)
    elif node.maintenance and not any(order.changed is None for order in turn[ORDERS].get(name, ())):
        ended = replace(node.maintenance, until=min(node.maintenance.until, turn.now))
        node = replace(node, maintenance=None if node.usable else ended)
    if old and old.silent:
        history.tell(turn, name, "heard", f"heard again, and {node.state}")
    _put(turn, name, old, node)


def add_events(turn: Turn, name: str, events: Sequence[Event], skew: timedelta) -> None:
    tie, origins = turn[TIES][name], [history.origin(event) for event in events]
    # Only an agent whose store was lost or put back sends ids that we have passed.
    had = history.known(turn, name, origins) if events[0].id <= tie.highest else set()
    for event, origin in zip(events, origins, strict=True):
        if origin not in had:
            history.add(turn, name, replace(event, time=min(_shifted(event.time, skew, turn.now), turn.now)), origin)
    turn[TIES][name] = replace(
        tie, cursor=events[-1].id, cursor_time=events[-1].time.timestamp(), highest=max(tie.highest, events[-1].id)
    )


def fall_silent(turn: Turn, name: str, after: object) -> None:
    turn[TIES][name] = replace(turn[TIES][name], hub="", session=0)
    if not (old := turn[NODES].get(name)):
        return
    history.tell(turn, name, SILENT, f"no heartbeat for {after}")
    # Planned work, or the reboot that we allowed, explains it.
    expected = old.in_maintenance(turn.now) or name in turn[PERMITS]
    _put(turn, name, old, replace(old, silent=True, causes=old.causes | ({} if expected else {SILENT: turn.now})))


def forget(turn: Turn, names: Collection[str], by: str, reason: str) -> None:
    """Its history stays, and so does its cursor: should it come back, nothing is doubled."""
    for name in names:
        del turn[NODES][name], turn[ORDERS][name]  # a permit runs out by itself
        turn[TIES][name] = replace(turn[TIES].get(name, Tie()), hub="", session=0)
        history.tell(turn, name, "forgotten", f"forgotten{reason and ': '}{reason}", by)
    turn.stirred = True


def _put(turn: Turn, name: str, old: Node | None, node: Node) -> None:
    turn.stirred |= node.causes != (old.causes if old else {}) or bool(old and old.maintenance != node.maintenance)
    turn[NODES][name] = node if old and old.state == node.state else replace(node, since=turn.now)


def _shifted(time: datetime, skew: timedelta, otherwise: datetime) -> datetime:
    with contextlib.suppress(OverflowError):
        if 1971 <= (shifted := time + skew).year < 3000:
            return shifted
    return otherwise


def _finite(number: float) -> float:
    return number if math.isfinite(number) else 0.0  # JSON has no other

"""One notification. The JSON of these types is the webhook's body, and public interface."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from nodevet.model import Remedy, format_utc, one_line

MAX_CHANGES = 100
MAX_TEXT = 1800  # characters; some chat services refuse more than 2,000


class Kind(StrEnum):
    """What a notification is about, in the order in which its lines are listed."""

    INCIDENT = "incident"
    SILENT = "silent"
    FAULT = "fault"
    NOT_RETURNED = "not_returned"


class TopicStatus(StrEnum):
    BEGAN = "began"
    ENDED = "ended"


class TopicDetails(Struct, frozen=True, kw_only=True):
    kind: Kind
    cause: str
    message: str  # what is true of all its nodes
    remedy: Remedy = Remedy.NONE
    incident: int | None = None
    shared: tuple[str, ...] = ()  # what an incident's nodes have in common
    since: datetime | None = None  # when it began on the first of them
    capped: str = ""  # those of an incident's nodes that `max_out` keeps in service, as a host list


class TopicChange(TopicDetails, frozen=True, kw_only=True):
    status: TopicStatus
    hosts: str
    count: int


class Notice(Struct, frozen=True, kw_only=True):
    schema: int = 1
    id: str  # the same on each try
    source: str  # "hub", or a lone agent's node
    time: datetime
    title: str
    text: str
    changes: tuple[TopicChange, ...]
    omitted: int = 0  # changes beyond the limit


def compose(source: str, time: datetime, changes: Sequence[TopicChange]) -> Notice:
    changes = sorted(
        changes, key=lambda c: (c.status is TopicStatus.ENDED, list(Kind).index(c.kind), -c.count, c.cause)
    )
    lines, room = [], MAX_TEXT
    for line in map(_line, changes):
        if (room := room - len(line) - 1) < 0:
            break
        lines.append(line)
    if left_out := len(changes) - len(lines):
        lines.append(f"and {left_out} more; see `nodevet {'fleet ' * (source == 'hub')}status`")
    return Notice(
        id=secrets.token_hex(8),
        source=source,
        time=time,
        title=f"nodevet: {_headline(changes[0], 60)}" + (f", and {len(changes) - 1} more" if changes[1:] else ""),
        text="\n".join(lines),
        changes=tuple(changes[:MAX_CHANGES]),
        omitted=len(changes[MAX_CHANGES:]),
    )


def _headline(change: TopicChange, room: int) -> str:
    hosts, cause = one_line(change.hosts, room), _without_mentions(change.cause, 120)
    hosts += f" ({change.count} nodes)" if change.count > 1 else ""
    began, ended = {
        Kind.INCIDENT: (
            f"incident {change.incident}: {cause} on {hosts}",
            f"incident {change.incident} is over: {cause} on {hosts}",
        ),
        Kind.SILENT: (f"silent: {hosts}", f"heard again: {hosts}"),
        Kind.FAULT: (f"{cause} on {hosts}", f"cleared: {cause} on {hosts}"),
        Kind.NOT_RETURNED: (f"not back from maintenance: {hosts}", f"back from maintenance: {hosts}"),
    }[change.kind]
    return began if change.status is TopicStatus.BEGAN else ended


def _line(change: TopicChange) -> str:
    line = _headline(change, 400)
    if change.status is TopicStatus.ENDED:
        return line
    line += f": {_without_mentions(change.message, 400)}" if change.message else ""
    line += f"; remedy: {change.remedy}" if change.remedy is not Remedy.NONE else ""
    line += f"; they share {_without_mentions(', '.join(change.shared), 200)}" if change.shared else ""
    line += f"; since {format_utc(change.since)}" if change.since else ""
    if change.capped:
        kept = f"max_out keeps {one_line(change.capped, 200)} in service"
        return f"{line}; {kept}; to take them out: nodevet fleet agree {change.incident}"
    return line + (f"; any repairs wait for: nodevet fleet agree {change.incident}" if change.incident else "")


def _without_mentions(text: str, limit: int) -> str:
    """Makes a node's text safe for a chat room, where an @ could alert everybody."""
    return one_line(text, limit).replace("@", "(at)").replace("<!", "< !")

"""Compares what is wrong now with what was last announced."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.structs import asdict, replace

from nodevet.config.hosts import fold
from nodevet.model import Remedy
from nodevet.notify.notice import TopicChange, TopicDetails, TopicStatus


class Topic(Struct, frozen=True):
    matter: TopicDetails
    nodes: frozenset[str]


@dataclass
class OpenTopics:
    """What is wrong now."""

    nodes: dict[str, dict[str, TopicDetails]] = field(default_factory=dict)  # by topic, then by node
    held: set[str] = field(default_factory=set)  # nodes on which nothing ends yet: they are away, not mended
    ends_quietly: Callable[[TopicDetails, str], bool] = lambda details, node: False  # with no notification
    join_messages: Callable[[Collection[str]], str] = min  # makes one of several nodes' messages
    due: float | None = None  # seconds until time alone changes this

    def add(self, node: str, details: TopicDetails) -> None:
        key = f"{details.kind} {details.incident or details.cause}"
        self.nodes.setdefault(key, {}).setdefault(node, details)


def compare(told: Mapping[str, Topic], open_topics: OpenTopics) -> tuple[dict[str, Topic], list[TopicChange]]:
    """Returns the topics as they are now, and the changes from `told` that must be announced."""
    topics, changes = {}, []
    for key in told.keys() | open_topics.nodes.keys():
        now = open_topics.nodes.get(key, {})
        old = told.get(key) or Topic(_join([*now.values()], open_topics), frozenset())
        began, ended = now.keys() - old.nodes, set(old.nodes - now.keys())
        if old.matter.incident:  # told once as it opens and once as it closes, however its nodes come and go
            began = began if began - open_topics.held else set()
            nodes = old.nodes | began if now else frozenset()
            began, ended = set() if old.nodes else began, set() if now else ended
            if not old.matter.capped and any(each.capped for each in now.values()):  # bad nodes now get work
                old, began = Topic(next(iter(now.values())), old.nodes), set(now)
        else:
            ended -= open_topics.held
            nodes = (old.nodes | began) - ended
            ended = {node for node in ended if not open_topics.ends_quietly(old.matter, node)}
        if nodes:
            joined = _join([old.matter, *(now[node] for node in began)], open_topics)
            topics[key] = Topic(joined, nodes)
        if began:
            changes.append(_change(_join([now[node] for node in began], open_topics), TopicStatus.BEGAN, began))
        if ended:
            changes.append(_change(old.matter, TopicStatus.ENDED, ended))
    return topics, changes


def _join(details: Sequence[TopicDetails], open_topics: OpenTopics) -> TopicDetails:
    """What is true of all these nodes. One node's GPU or remedy is not."""
    remedies = {each.remedy for each in details}
    return replace(
        details[0],
        message=open_topics.join_messages({each.message for each in details}),
        remedy=remedies.pop() if len(remedies) == 1 else Remedy.NONE,
        since=min((each.since for each in details if each.since), default=None),
    )


def _change(details: TopicDetails, status: TopicStatus, nodes: set[str]) -> TopicChange:
    return TopicChange(**asdict(details), status=status, hosts=fold(nodes), count=len(nodes))

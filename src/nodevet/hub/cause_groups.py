"""Groups nodes by their cause, and says of each group only what is true of all its nodes."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

from msgspec import Struct

from nodevet.api.fleet import STATES, Cause, CauseVariant
from nodevet.config.hosts import fold
from nodevet.model import Remedy, State

MAX_VARIANTS = 10
GAP = "..."


class NodeCause(Struct, frozen=True, kw_only=True):
    """Why one node is listed."""

    node: str
    state: str
    cause: str
    message: str
    remedy: Remedy = Remedy.NONE
    since: datetime | None
    capped: bool = False


def group_by_cause(nodes: Iterable[NodeCause]) -> tuple[Cause, ...]:
    """Returns the groups, the worst first."""
    groups: dict[tuple[str, str, bool], list[NodeCause]] = {}
    for each in nodes:
        groups.setdefault((each.state, each.cause, each.capped), []).append(each)
    return tuple(sorted(map(_describe_group, groups.values()), key=_rank))


def common_message(messages: Collection[str]) -> str:
    """The words that all these messages have in the same places, with `...` for the others."""
    if len(messages) == 1:
        return next(iter(messages))
    split = [message.split() for message in messages]
    if len({len(words) for words in split}) == 1:
        kept = _same_words(split)
    else:  # only the beginning and the end can be lined up
        start = list(itertools.takewhile(GAP.__ne__, _same_words(split)))
        end = list(itertools.takewhile(GAP.__ne__, _same_words([words[len(start) :][::-1] for words in split])))
        kept = [*start, GAP, *reversed(end)]
    if sum(word != GAP for word in kept) < 2:  # one word says nothing
        return "differs from node to node"
    return " ".join(word for word, before in zip(kept, ["", *kept], strict=False) if not word == before == GAP)


def _same_words(messages: Sequence[Sequence[str]]) -> list[str]:
    return [words[0] if len(set(words)) == 1 else GAP for words in zip(*messages, strict=False)]


def _describe_group(nodes: Sequence[NodeCause]) -> Cause:
    variants: dict[tuple[str, Remedy], list[str]] = {}
    for each in nodes:
        variants.setdefault((each.message, each.remedy), []).append(each.node)
    commonest = sorted(variants.items(), key=lambda item: (-len(item[1]), min(item[1])))[:MAX_VARIANTS]
    found = {remedy for _, remedy in variants}
    remedies = tuple(remedy for remedy in Remedy if remedy in found)
    times = [each.since for each in nodes if each.since]
    return Cause(
        state=nodes[0].state,
        cause=nodes[0].cause,
        message=common_message({message for message, _ in variants}),
        remedy=remedies[0] if len(remedies) == 1 else Remedy.NONE,
        count=len(nodes),
        hosts=fold(each.node for each in nodes),
        since=min(times, default=None),
        latest=max(times, default=None),
        capped=nodes[0].capped,
        remedies=remedies if len(remedies) > 1 else (),
        variants=tuple(
            CauseVariant(message=message, remedy=remedy, count=len(names), hosts=fold(names))
            for (message, remedy), names in (commonest if len(variants) > 1 else ())
        ),
    )


def _rank(cause: Cause) -> tuple[object, ...]:
    # A capped node is as broken as an unhealthy one.
    return -STATES.index(State.UNHEALTHY if cause.capped else cause.state), cause.capped, -cause.count, cause.cause

"""Host lists such as `gpu[001-064]`."""

import re
from collections.abc import Iterable

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
from ClusterShell.RangeSet import RangeSet

from nodevet.errors import BadInput

MAX_HOSTS = 200_000


def parse(text: str) -> NodeSet:
    """In lower case. Spaces and line ends separate too."""
    text = re.sub(r"[\s,]*\s[\s,]*", ",", text.lower().lstrip("\ufeff")).strip(",")
    spans = re.findall(r"(?<=[\[,])(\d+)-(\d+)", text)
    if any(len(last) > 12 for _, last in spans) or sum(max(0, int(b) - int(a[:12])) for a, b in spans) > MAX_HOSTS:
        raise BadInput(f"a host list may hold at most {MAX_HOSTS:,} nodes")
    try:
        return NodeSet(text, resolver=RESOLVER_NOGROUP)
    except (NodeSetException, ValueError) as error:
        raise BadInput(f"not a host list such as gpu[001-064]: {error}") from None


def expand(text: str) -> list[str]:
    if len(hosts := parse(text)) > MAX_HOSTS:
        raise BadInput(f"a host list may hold at most {MAX_HOSTS:,} nodes")
    return list(hosts)


def fold(names: Iterable[str]) -> str:
    """Only the last number of a name is folded: folding several at once takes minutes for a large fleet."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = re.fullmatch(r"(.*\D|)(\d{1,12})(\D*)", name)
        numbers.setdefault((match[1], match[3]) if match else (name, ""), []).append(match[2] if match else "")
    parts = []
    for (head, tail), found in sorted(numbers.items()):
        parts += [head] if "" in found else []
        if len(digits := {*filter(None, found)}) > 1:
            parts.append(f"{head}[{RangeSet.fromlist(sorted(digits))}]{tail}")
        elif digits:
            parts.append(f"{head}{digits.pop()}{tail}")
    return ",".join(parts)

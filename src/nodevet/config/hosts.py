"""Host lists such as `gpu[001-064]`."""

import itertools
import math
import re
from collections.abc import Iterable

from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolver, GroupSource
from ClusterShell.RangeSet import RangeSet, RangeSetException

from nodevet.errors import BadInput
from nodevet.runtime.text import decode_text

MAX_HOSTS = 200_000


def parse(text: str, node: str = "") -> NodeSet:
    """Parses ClusterShell's syntax, without groups. `*` and `?` select from `node` alone. A long list is slow."""
    text = _normalize(text)
    try:
        if odd := re.search(r"[^\w.,*?!&^\[\]-]", re.sub(r"\[.*?\]", "", text)):
            raise ValueError(f"{odd[0]!r} has no meaning in one")
        if not text:
            raise ValueError("it names no host")
        return NodeSet(text, resolver=GroupResolver(GroupSource("node", allgroups=node)))
    except (NodeSetException, ValueError, AssertionError) as error:  # it asserts that a range is not too large
        raise BadInput(f"not a host list such as gpu[001-064] or gpu*: {error}") from None


def includes(text: str, node: str) -> bool:
    """Whether a configuration's host list has this node. Each term may name it with or without its domain."""
    names, found = {node.lower(), node.lower().partition(".")[0]}, False
    parse(text)
    if ".*" in text:
        raise BadInput("not a host list such as gpu[001-064] or gpu*: it is no regular expression, so write * for .*")
    for operator, term in re.findall(r"([,!&^]?)((?:\[.*?\]|[^,!&^])+)", _normalize(text)):
        fits = any(name in parse(term, name) for name in names if "." in term or "." not in name)
        found = {"!": found and not fits, "&": found and fits, "^": found != fits}.get(operator, found or fits)
    return found


def expand(text: str) -> list[str]:
    """The names in a list of only names, ranges and commas, in time that is linear in the result."""
    names: list[str] = []
    text = _normalize(text)
    items = re.findall(r"(?:[\w.-]|\[[^\[\]]+\])+", text, re.ASCII)
    try:
        if ",".join(items) != re.sub(",+", ",", text) or any(len(re.sub(r"\[.*?\]", "", i)) > 253 for i in items):
            raise ValueError("it may have only names, ranges in brackets, and commas")
        for item in items:
            pieces = re.split(r"[\[\]]", item)  # every second one is a range
            parts = [[*RangeSet(piece).striter()] if n % 2 else [piece] for n, piece in enumerate(pieces)]
            if len(names) + math.prod(map(len, parts)) > MAX_HOSTS or len(parts) > 9:
                raise ValueError(f"it may hold at most {MAX_HOSTS:,} nodes, and a name four ranges")
            names += map("".join, itertools.product(*parts))
    except (RangeSetException, ValueError) as error:
        raise BadInput(f"not a host list such as gpu[001-064]: {error}") from None
    return list(dict.fromkeys(names))


def _normalize(text: str) -> str:
    """The list in lower case, with commas for spaces and line ends. Raises `BadInput` if its ranges are too large."""
    text = decode_text(text.encode(errors="surrogatepass"), "replace")  # `$(cat FILE)` keeps a byte order mark
    text = re.sub(r"[\s,]+", ",", text.lower()).strip(",")
    ranges = ",".join(re.findall(r"\[([^\[\]]*)", text))
    if re.search(r"[^0-9,/-]|[0-9]{13}", ranges):
        raise BadInput("not a host list such as gpu[001-064]: brackets may hold only numbers of up to 12 digits")
    if sum(max(0, int(last) - int(first)) for first, last in re.findall(r"(\d+)-(\d+)", ranges)) > MAX_HOSTS:
        raise BadInput(f"a host list may hold at most {MAX_HOSTS:,} nodes")
    return text


def fold(names: Iterable[str]) -> str:
    """Folds names into a host list, by their last number only: folding several takes minutes for a large fleet."""
    numbers: dict[tuple[str, str], list[str]] = {}
    for name in names:
        match = re.fullmatch(r"(.*\D|)(\d{1,12})(\D*)", name, re.ASCII)
        numbers.setdefault((match[1], match[3]) if match else (name, ""), []).append(match[2] if match else "")
    parts = []
    for (head, tail), found in sorted(numbers.items()):
        parts += [head] if "" in found else []
        if len(digits := {*filter(None, found)}) > 1:
            (ranges := RangeSet()).update(digits)  # `fromlist` parses each number, and takes five times as long
            parts.append(f"{head}[{ranges}]{tail}")
        elif digits:
            parts.append(f"{head}{digits.pop()}{tail}")
    return ",".join(parts)

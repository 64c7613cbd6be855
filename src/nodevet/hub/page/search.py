"""Finds nodes by name, host list, state, clique, fault, GPU or note."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import quote

from nodevet.api.fleet import STATES
from nodevet.api.insights import GpuHistory
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.hub import cliques, parts, status
from nodevet.hub.differences import differences_by_node
from nodevet.hub.page import shared
from nodevet.hub.page.viewer import Viewer
from nodevet.hub.records import INCIDENTS, NODES, NodeRecord
from nodevet.model import one_line

MAX_TEXT = 1 << 18  # characters; a host list can be long
MAX_WORDS = 12  # that name no hosts
MAX_LISTED = 10  # nodes, and GPUs, that are told of one by one
SHORTEST_ID = 6  # characters of a serial number or a UUID; fewer are in many by chance
KINDS = (*STATES, "odd", "different", "capped", "noted")  # what may follow `is:`
_INCIDENT = re.compile(r"@?incident[ #-]*([0-9]{1,18})")


@dataclass
class SearchResult:
    text: str
    names: dict[str, list[str]] = field(default_factory=dict)  # each node, with what matched if it isn't the name
    unknown: list[str] = field(default_factory=list)  # the names in a host list that are not in the fleet
    gpus: Sequence[GpuHistory] = ()  # also those that are in no node now
    forgotten: list[str] = field(default_factory=list)  # nodes that have left, but have a past or a matching note
    incident: str = ""
    problem: str = ""

    @property
    def address(self) -> str:
        """The page to go to, if there is only one."""
        if len(self.names) == 1 and not self.unknown and len(self.gpus) <= 1:
            return f"/nodes/{quote(next(iter(self.names)))}"
        if not self.names and len(self.gpus) == 1:
            return f"/gpus/{quote(self.gpus[0].name, safe='')}"
        return ""


class NodeSearch:
    """One search. Words that name hosts add up, and each other word narrows them."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer
        self._view = viewer.hub.view
        self._nodes = self._view[NODES]

    def find(self, text: str) -> SearchResult:
        if len(text) > MAX_TEXT:
            return SearchResult(one_line(text, 80), problem=f"a search may have {MAX_TEXT:,} characters")
        result, text = SearchResult(one_line(text, 80)), _tidy(text)
        if asked := _INCIDENT.fullmatch(text):
            text, result.incident = f"@incident-{int(asked[1])}", str(int(asked[1]))
        words = list(dict.fromkeys(text.split()))
        named: list[str] = []
        others: list[str] = []
        for word in words:
            if len(named) > hosts.MAX_HOSTS:
                return SearchResult(result.text, problem=f"a host list may hold at most {hosts.MAX_HOSTS:,} nodes")
            found = self._read_hosts(word, result)
            named += found
            others += [] if found else [word]
        if named and others:
            result.names = self._match(others, [name for name in named if name in self._nodes])
        if words and not result.names and (others or not any(name in self._nodes for name in named)):
            result.names = self._match(words, sorted(self._nodes))  # a note may name a node
        if named and not result.names and _look_like(others, named):
            result.names = {name: [] for name in named if name in self._nodes}
            result.unknown = [name for name in dict.fromkeys(named + others) if name not in self._nodes]
        if len(words) == 1 and not named and len(text) >= SHORTEST_ID:
            result.gpus = parts.search_gpus(self._view, text, MAX_LISTED)
        if not result.names and words:
            result.forgotten = self._match_forgotten(words)
        result.problem = "" if result.names else result.problem
        return result

    def resolve(self, name: str) -> list[str]:
        """The nodes that a name means, whether or not it, or they, have a domain."""
        if (name := name.rstrip(".")) in self._nodes:
            return [name]
        short, dot, _ = name.partition(".")
        return ([short] if short in self._nodes else []) if dot else self._with_domains.get(name, [])

    @cached_property
    def _with_domains(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self._nodes:
            if "." in name:
                found.setdefault(name.partition(".")[0], []).append(name)
        return found

    def _read_hosts(self, word: str, result: SearchResult) -> list[str]:
        """The hosts that a word names, with the unknown ones if it is a list. Empty if it is some other word."""
        if word.startswith("@incident-") and word.removeprefix("@incident-") not in self._view[INCIDENTS]:
            result.incident = word.removeprefix("@incident-") if _INCIDENT.fullmatch(word) else ""
            return []
        try:
            if word.startswith("@"):
                return status.select(self._view, word)
            if not re.search(r"[\[,]", word):
                return self.resolve(word)
            return [name for each in hosts.expand(word) for name in self.resolve(each) or [each]]
        except BadInput as error:
            result.problem = str(error)
            return []

    def _match(self, words: Sequence[str], names: Sequence[str]) -> dict[str, list[str]]:
        """Those of these nodes that match every word."""
        found: dict[str, list[str]] = {name: [] for name in names}
        words = [part for word in words for part in word.split(",") if part]
        for word in words[:MAX_WORDS]:
            matches = self._match_kind(word[3:]) if word.startswith("is:") else self._match_word(word, list(found))
            found = {
                name: why + [matches[name]] * bool(matches[name]) for name, why in found.items() if name in matches
            }
        return found if words else {}

    def _match_kind(self, kind: str) -> dict[str, str]:
        if kind == "odd":
            return dict(shared.odd_nodes(self._view))
        if kind == "different":
            by_node = differences_by_node(self._view, guest=self._viewer.guest)
            return {name: "; ".join(how) for name, how in by_node.items()}
        if kind == "noted":
            return dict.fromkeys(self._viewer.notes, "")
        if kind == "capped":
            return {name: "" for name, node in self._nodes.items() if not node.silent and node.verdict.is_capped}
        return {name: "" for name, node in self._nodes.items() if node.state == kind}

    def _match_word(self, word: str, names: Sequence[str]) -> dict[str, str]:
        """A word that ends in a digit matches longer ones only if it is nowhere whole: xid-13 is not xid-137."""
        if "*" in word and len(word) < 256 and (fitting := fnmatch.filter(names, word)):
            return dict.fromkeys(fitting, "")
        whole: dict[str, str] = {}
        part: dict[str, str] = {}
        notes, token = self._viewer.notes, re.compile(rf"{re.escape(word[:1000])}(?!\d)" if word[-1].isdigit() else "")
        for name in names:
            node = self._nodes[name]
            if word == node.state or word in name:
                whole[name] = ""
            for note in notes.get(name, ()):
                if word in (text := _spell_xids(note.text.lower())):
                    (whole if token.search(text) else part).setdefault(name, f"note: {note.text}")
            for text, label in self._texts(name, node, word):
                (whole if token.search(text.lower()) else part).setdefault(name, label)
        return whole or part

    def _texts(self, name: str, node: NodeRecord, word: str) -> Iterator[tuple[str, str]]:
        """Each of a node's texts that has the word, and how a result names it."""
        if word in (clique := cliques.clique_of(self._view, name)).lower() and len(word) >= min(len(clique), 4):
            yield clique, f"clique {clique}"
        for gpu in node.verdict.gpus if len(word) >= SHORTEST_ID else ():
            if word in (text := f"{gpu.serial} {gpu.uuid}").lower():
                yield text, f"{gpu.subject} is {gpu.serial or gpu.uuid}"
        if node.state == "healthy" and not (node.verdict.faults or node.maintenance):
            return
        node = status.public_node(node) if self._viewer.guest else node
        for fault in node.verdict.faults:
            if word in (text := _spell_xids(f"{fault.code} {fault.check} {fault.subject} {fault.message}".lower())):
                yield text, f"{fault.code}: {fault.message}"
        cause = ": ".join(status.main_cause(node, self._viewer.hub.store.now()))
        if word in (text := _spell_xids(cause.lower())):
            yield text, cause

    def _match_forgotten(self, words: Sequence[str]) -> list[str]:
        """A forgotten node keeps its notes."""
        left = ((name, notes) for name, notes in self._viewer.notes.items() if name not in self._nodes)
        texts = ((name, _spell_xids(" ".join(note.text for note in notes).lower())) for name, notes in left)
        return [name for name, text in texts if all(word in text for word in words[:MAX_WORDS])][:MAX_LISTED]


def _look_like(words: Sequence[str], names: Sequence[str]) -> bool:
    """Whether the words differ from some of the names only in their numbers, as unknown hosts in a list do."""
    shapes = {re.sub(r"\d+", "0", name) for name in names} if words else set()
    return all(re.sub(r"\d+", "0", word) in shapes for word in words)


def _tidy(text: str) -> str:
    """Undoes what pasting adds, such as quotes, invisible characters and spaces in a host list."""
    text = "".join(char if char.isprintable() else " " * char.isspace() for char in text).lower()
    text = " ".join(text.split()).strip("'\"`\u2018\u2019\u201c\u201d ,")
    text = re.sub(r"(?<=[\w\]])[:;.]+(?= |$)", "", text)  # as in `gpu[1-4]: what is wrong`
    text = re.sub(r" ?, ?", ",", text)
    text = re.sub(r"\[[^\[\]]*\]", lambda found: f"[{found[0][1:-1].strip().replace(' ', ',')}]", text)
    return _spell_xids(text)


def _spell_xids(text: str) -> str:
    """Writes `xid 79` as its code."""
    return re.sub(r"\bxid[ _:]{0,2}(\d)", r"xid-\1", text) if "xid" in text else text

"""What the interpreter remembers between records. It is bounded, and is stored as JSON beside the log's cursor."""

from collections import Counter
from typing import TypeVar

from msgspec import Struct

MAX_ENTRIES = 128  # of each kind

_Entry = TypeVar("_Entry", "RuleMatches", "SeenLine")


class RuleMatches(Struct, array_like=True):
    """When a rule last matched, for one subject."""

    rule: str
    subject: str
    code: str
    times: list[float]


class SeenLine(Struct, array_like=True):
    """A line that bears on later ones."""

    rule: str
    seconds: float
    groups: dict[str, str]
    text: str = ""


class InterpreterState(Struct, omit_defaults=True):
    tallies: dict[str, RuleMatches] = {}
    waiting: dict[str, SeenLine] = {}  # for a rule's `then`
    excuses: dict[str, SeenLine] = {}
    failed_gpu: str = ""  # the subject that last needed a repair: some lines name no GPU
    failed_at: float = 0.0


def store_bounded(entries: dict[str, _Entry], key: str, entry: _Entry) -> None:
    """Stores an entry as the newest. If there are too many, the rule that has the most loses its oldest."""
    entries.pop(key, None)
    entries[key] = entry
    if len(entries) > MAX_ENTRIES:
        ((busiest, _),) = Counter(each.rule for each in entries.values()).most_common(1)
        del entries[next(name for name, each in entries.items() if each.rule == busiest)]

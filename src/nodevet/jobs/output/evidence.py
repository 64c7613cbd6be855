"""What one run of a job printed that bears on its failure, in bounded memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from nodevet.jobs.output.layout import MAX_LINKS, Layout
from nodevet.jobs.output.prefixes import Origin
from nodevet.jobs.output.rules import CAUSES, LineKind, OutputRule

MAX_CLUES = 500  # of one rule
WENT_ON = 2  # so many new steps show that the job went on; one may have been under way


@dataclass(slots=True, eq=False)
class Clue:
    """A line that matched a rule."""

    rule: OutputRule
    origin: Origin
    line: str
    number: int
    steps: int = 0  # how many the run had counted before this line
    failed_hosts: int = 0  # on how many a launcher had seen a process fail before this line
    named: tuple[str, ...] = ()  # the hosts that the line is about, if not the printer
    words: tuple[str, ...] = ()  # those before the message that may be hosts' names
    peer: str = ""
    mount: str = ""
    chained: bool = False  # an exception that was raised while another was handled
    uncaught: bool = False
    relayed: bool = False  # the printer tells of another process
    recovered: bool = False

    @property
    def kind(self) -> LineKind:
        return self.rule.kind


class RunEvidence:
    """The first line of each class from each process, or the latest if the job has made progress in between."""

    def __init__(self, allocation: Collection[str]) -> None:
        self.layout = Layout(allocation)
        self.steps = 0  # they are counted only after a clue, until they show that the job went on
        self.exited = False  # a launcher saw a process end
        self.cancelled = False
        self._clues: dict[OutputRule, dict[object, Clue]] = {}
        self._steps_at_clue: int | None = None
        self._exits: dict[int, int] = {}  # by task, the number of the line

    def __iter__(self) -> Iterator[Clue]:
        clues = (clue for of_rule in self._clues.values() for clue in of_rule.values())
        return iter(sorted(clues, key=lambda clue: clue.number))

    def __bool__(self) -> bool:
        return bool(self._clues)

    @property
    def in_doubt(self) -> bool:
        """Whether the job has yet to show that it went on after the last clue."""
        return self._steps_at_clue is not None and self.steps - self._steps_at_clue < WENT_ON

    def add(self, clue: Clue) -> None:
        clue.steps = self._steps_at_clue = self.steps
        clue.failed_hosts = len(self.layout.failed)
        self.exited |= clue.kind in (LineKind.EXIT, LineKind.CANCEL)
        self.cancelled |= clue.kind is LineKind.CANCEL
        clues = self._clues.setdefault(clue.rule, {})
        key = clue.origin, clue.named, clue.words, clue.peer, clue.mount
        if key not in clues and len(clues) >= MAX_CLUES:
            replaced: object = next(iter(clues))
        else:
            replaced = key
        if replaced in clues and clues[replaced].steps == self.steps:
            return
        clues.pop(replaced, None)
        clues[key] = clue

    def is_full(self, rule: OutputRule) -> bool:
        """Whether a further line of this rule would be dropped, until the job makes progress."""
        clues = self._clues[rule]
        return len(clues) >= MAX_CLUES and next(iter(clues.values())).steps == self.steps

    def recover(self, origin: Origin) -> None:
        """Notes that a port of this host is up again."""
        for rule, clues in self._clues.items():
            if rule.kind is LineKind.LINK:
                for clue in clues.values():
                    clue.recovered |= clue.origin.host == origin.host

    def end_tasks(self, tasks: list[int], number: int) -> list[Clue]:
        """Notes that tasks ended. If one has ended before, gives the clues that belong to the run since then."""
        before = max((self._exits.get(task, 0) for task in tasks), default=0)
        if len(self._exits) < MAX_LINKS:
            self._exits.update(dict.fromkeys(tasks, number))
        if not before:
            return []
        causes = (clue for rule, clues in self._clues.items() if rule.kind in CAUSES for clue in clues.values())
        first = min((clue.number for clue in causes if clue.number > before), default=None)
        return [] if first is None else [clue for clue in self if clue.number >= first]

"""The rules that say what a line shows, and the searches that find such lines."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from enum import StrEnum
from functools import cache
from importlib.resources import files

import msgspec
import re2

from nodevet.checks.kernel.patterns import Regex


class LineKind(StrEnum):
    DOWN = "down"  # the node that the line names has failed
    GPU = "gpu"  # the printing node's hardware
    DRIVER = "driver"  # the printing node's software, which many nodes may have in common
    NVLINK = "nvlink"  # the printing node's, but healthy peers may print it too
    LINK = "link"  # the printing node's port, or the switch
    STORAGE = "storage"  # shared, if several hosts print it
    JOB = "job"
    MEMORY = "memory"  # the job's, if it holds the memory itself
    EXCEPTION = "exception"  # the job's, unless it was caught or follows from another failure
    SILENT = "silent"  # the named host does not answer; it takes two such rules to prove that it is down
    UNCLEAR = "unclear"  # a first failure that proves nothing
    KILLED = "killed"  # the same, but the end of a job causes it too
    TIMEOUT = "timeout"
    VICTIM = "victim"
    STOP = "stop"  # a signal from outside
    EXIT = "exit"  # a launcher saw a process end
    CANCEL = "cancel"  # the scheduler ended the whole step or job
    RECOVERY = "recovery"  # a port came back
    START = "start"  # printed when a run begins
    RESTART = "restart"  # printed only when a further run begins


OF_NODE = frozenset({LineKind.DOWN, LineKind.GPU, LineKind.DRIVER, LineKind.NVLINK, LineKind.LINK})
OF_JOB = frozenset({LineKind.JOB, LineKind.MEMORY, LineKind.EXCEPTION})
OF_SYSTEM = OF_NODE | {LineKind.STORAGE}
CAUSES = OF_SYSTEM | OF_JOB


class OutputRule(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """One class of line. The groups `named` and `peer` capture a host that the line is about."""

    kind: LineKind
    match: tuple[str, ...] = ()
    says: str = ""
    survivable: bool = False  # a job may print it and go on
    needs_waiters: bool = False  # the job's container may be the cause, unless other hosts started and timed out

    def search(self, text: str) -> re.Match[str] | None:
        return next(filter(None, (_compiled(pattern).search(text) for pattern in self.match)), None)

    def find_all(self, text: str) -> Iterator[re.Match[str]]:
        return (match for pattern in self.match for match in _compiled(pattern).finditer(text))


@cache
def load_rules() -> tuple[OutputRule, ...]:
    text = files(__package__).joinpath("rules.toml").read_text()
    return msgspec.convert(tomllib.loads(text)["rule"], tuple[OutputRule, ...])


def any_of(patterns: Iterable[str]) -> Regex:
    """Compiles a search of bytes for any of the patterns, in one pass however many they are."""
    return re2.compile(_either(patterns), _options())


def which_of(groups: Iterable[Iterable[str]]) -> Regex:
    """Compiles a set whose `Match` gives the index of each group that has a pattern in a line."""
    patterns = re2.Set.SearchSet(_options())
    for group in groups:
        patterns.Add(_either(group))
    patterns.Compile()
    return patterns


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


def _either(patterns: Iterable[str]) -> bytes:
    return re.sub(r"\(\?P<\w+>", "(?:", "|".join(patterns)).encode()


def _options() -> Regex:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1  # output need not be UTF-8
    options.never_capture = True
    options.log_errors = False
    options.max_mem = 32 << 20  # with too little, RE2 silently takes a far slower engine
    return options

"""Learns which host ran each task and rank, and places a line on its host. It never divides a rank by a count."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from enum import Enum, auto
from itertools import islice

from nodevet.config.hosts import expand
from nodevet.errors import BadInput
from nodevet.jobs.output.prefixes import ADDRESS, Origin, looks_like_host

MAX_LINKS = 300_000  # tasks, ranks and addresses that are remembered
MAX_HOSTS = 50_000
MAX_LISTED = 4096  # tasks or hosts in one line

_CONTAINER_ID = re.compile(r"[0-9a-f]{12}|localhost")


class Link(Enum):
    """What a number or name in a key of the layout stands for."""

    SRUN_TASK = auto()  # as srun itself placed it
    TASK = auto()  # as its own lines did
    RANK = auto()
    MPI_RANK = auto()
    FIRST_RANK = auto()  # of a torchrun agent, whose ranks are consecutive
    NCCL_RANK = auto()  # in the largest communicator
    STATED_RANK = auto()  # as the job's own code printed it
    ADDRESS = auto()


def short_name(name: str) -> str:
    name = name.removeprefix("::ffff:").rstrip(".,")
    return name if ADDRESS.fullmatch(name) else name.partition(".")[0]


def hosts_in(text: str) -> tuple[str, ...]:
    """The short names in a host list."""
    text = text.rstrip(".,")
    if "[" not in text:
        return tuple(short_name(name) for name in text.split(",") if name)
    if (
        sum(
            math.prod(len(numbers_in(each)) for each in re.findall(r"\[(.*?)\]", item))
            for item in re.split(r"(?<=\]),", text)
        )
        >= MAX_LISTED
    ):
        return ()
    try:
        names = expand(text)
    except BadInput:
        return ()
    stem = text.partition("[")[0]  # `expand` gives lower case
    return tuple(short_name(stem + name[len(stem) :] if name.startswith(stem.lower()) else name) for name in names)


def numbers_in(text: str) -> list[int]:
    ranges = (
        range(int(first), int(last or first) + 1) for first, last in re.findall(r"(\d{1,7})(?:-(\d{1,7}))?", text)
    )
    return list(islice((number for each in ranges for number in each), MAX_LISTED))


class Layout:
    """The hosts of one run. Where lines disagree, it keeps every host that they name."""

    def __init__(self, allocation: Collection[str]) -> None:
        self.hosts: dict[str, None] = {}  # each name that is surely a host's
        self.failed: dict[str, None] = {}  # those on which a launcher saw a process fail, in order
        self.launcher = False  # a task starts several ranks
        self._allocation = allocation
        self._links: dict[tuple[Link, int | str], tuple[str, ...]] = {}
        self._task_of: dict[int | str | None, int] = {}  # by rank, or by the name that a host gives itself
        self._srun_hosts: dict[str, int] = {}  # with the number of tasks
        self._last_task = self._last_rank = -1
        self._communicator = 0
        self._open_blocks: dict[tuple[int | None, str], list[str]] = {}  # torchrun's, which have not yet given a rank

    @property
    def in_block(self) -> bool:
        """Whether a torchrun block has given its host, but not yet its rank."""
        return bool(self._open_blocks)

    def observe(self, origin: Origin) -> None:
        """Learns from the prefixes of a line."""
        if origin.rank is not None:
            self._last_rank = max(self._last_rank, origin.rank)
            if origin.task is not None:
                self._note_task(origin.rank, origin.task)
        self.launcher |= origin.local_rank is not None or (
            origin.task is not None and origin.rank not in (None, origin.task)
        )
        if origin.host:
            self._place_process(origin, origin.host)
        elif origin.rank is not None and looks_like_host(origin.word):
            self._link(Link.STATED_RANK, origin.rank, short_name(origin.word))

    def candidates(self, origin: Origin) -> tuple[str, ...]:
        """The hosts that may have printed a line, by the best evidence that there is. One host means certainty."""
        for hosts in self._evidence(origin):
            if hosts := tuple(host for host in hosts if self.may_name(host)):
                return hosts
        return ()

    def host_at(self, name: str) -> tuple[str, ...]:
        """The host that a peer's name or address stands for, if that is known."""
        name = short_name(name)
        return self._get(Link.ADDRESS, name) if ADDRESS.fullmatch(name) or ":" in name else (name,)

    def hosts_among(self, words: Iterable[str]) -> tuple[str, ...]:
        names = dict.fromkeys(map(short_name, words))
        return tuple(name for name in names if (self._allocation or name in self.hosts) and self.may_name(name))

    def resembles_host(self, word: str) -> bool:
        """Whether a known host differs from the word only in its last character. This is too weak to name a node."""
        return len(word) > 2 and any(host[:-1] == word[:-1] for host in self.hosts)

    def _evidence(self, origin: Origin) -> Iterator[tuple[str, ...]]:
        own = short_name(origin.host or self._unspliced(origin.spliced))
        word = short_name(origin.word)
        if own in self._srun_hosts or own.lower() in self._allocation:
            yield (own,)
        # A container may have a name of its own, so the launcher's name for the host comes before it.
        task = origin.task if origin.task is not None else self._task_of.get(own or origin.rank)
        if len(by_srun := self._get(Link.SRUN_TASK, task)) == 1:
            yield by_srun
        if word in self.hosts or word.lower() in self._allocation:
            yield (word,)
        if own:
            yield self.host_at(own) or (own,)
        yield self._get(Link.TASK, task)
        yield self._get(Link.MPI_RANK, origin.mpi_rank)
        yield self._get(Link.RANK, origin.rank)
        if looks_like_host(word):
            yield (word,)
        if origin.rank is not None and origin.local_rank is not None:
            yield self._get(Link.FIRST_RANK, origin.rank - origin.local_rank)
        rank = origin.rank if origin.rank is not None or self.launcher else origin.mpi_rank
        if self._last_rank < self._communicator:  # or else it does not hold every rank
            yield self._get(Link.NCCL_RANK, rank)
        yield self._get(Link.STATED_RANK, rank)
        if not self.launcher:
            yield self._get(Link.MPI_RANK, rank)
            if task is None and self._tasks_are_ranks():
                yield self._get(Link.SRUN_TASK, rank)
            elif self._communicator > self._last_task and max(self._srun_hosts.values(), default=0) > 1:
                yield self._get(Link.NCCL_RANK, task)
        yield by_srun

    def _tasks_are_ranks(self) -> bool:
        """With one task a host, each task may have started ranks of its own without a word."""
        several = max(self._srun_hosts.values(), default=0) > 1
        return self._last_rank <= self._last_task and (several or self._last_task >= 2 * len(self.hosts) + 4)

    def may_name(self, host: str) -> bool:
        return host.lower() in self._allocation if self._allocation else not _CONTAINER_ID.fullmatch(host)

    def _unspliced(self, text: str) -> str:
        """The longest end of the text that is a known host, or else that differs from one only in its numbers."""
        ends = [short_name(text[at:]) for at in range(len(text)) if text[at].isalpha()]
        if known := [end for end in ends if end in self.hosts or end.lower() in self._allocation]:
            return known[0]
        stems = {re.sub(r"\d+", "0", host) for host in self.hosts} if ends else set()
        return next((end for end in ends if re.sub(r"\d+", "0", end) in stems), "")

    def _get(self, link: Link, key: int | str | None) -> tuple[str, ...]:
        return () if key is None else self._links.get((link, key), ())

    def _link(self, link: Link, key: int | str | None, *hosts: str) -> None:
        if key is None or (known := self._links.get((link, key), ())) == hosts:
            return
        if known or len(self._links) < MAX_LINKS:
            self._links[link, key] = tuple(dict.fromkeys(known + hosts))[:8] if known else hosts[:8]

    def _note_task(self, key: int | str, task: int) -> None:
        if len(self._task_of) < MAX_LINKS:
            self._task_of[key] = task

    def _add_host(self, name: str, *, failed: bool = False) -> str:
        host = short_name(name)[:63]
        if host in self.hosts or len(self.hosts) < MAX_HOSTS:
            self.hosts[host] = None
            if failed:
                self.failed[host] = None
        return host

    def _place_process(self, origin: Origin, name: str, *, failed: bool = False) -> str:
        host = self._add_host(name, failed=failed)
        if origin.task is not None:
            self._link(Link.TASK, origin.task, host)
            self._note_task(host, origin.task)
        self._link(Link.MPI_RANK, origin.mpi_rank, host)
        if origin.rank is not None:
            self._link(Link.RANK, origin.rank, host)
            if origin.local_rank is not None:
                self._link(Link.FIRST_RANK, origin.rank - origin.local_rank, host)
        return host

    def read_srun_tasks(self, match: re.Match[str], _: Origin) -> None:
        tasks = numbers_in(match["tasks"])
        hosts = [self._add_host(host, failed=match[0].startswith("error")) for host in hosts_in(match["hosts"])]
        for task in tasks:
            self._link(Link.SRUN_TASK, task, *hosts[:8])
        self._last_task = max([self._last_task, *tasks])
        for host in hosts:
            if host in self.hosts:
                self._srun_hosts[host] = self._srun_hosts.get(host, 0) + len(tasks) // len(hosts)

    def read_block_host(self, match: re.Match[str], origin: Origin) -> None:
        self.launcher = True
        host = self._place_process(origin, match["host"], failed=True)
        if len(self._open_blocks) < MAX_HOSTS:
            waiting = self._open_blocks.setdefault((origin.task, origin.word), [])
            waiting[:] = [*waiting[-7:], host]

    def read_block_rank(self, match: re.Match[str], origin: Origin) -> None:
        rank, local_rank = int(match["rank"]), min(int(match["local"]), 64)
        self._last_rank = max(self._last_rank, rank)
        if not (waiting := self._open_blocks.get((origin.task, origin.word))):
            return
        hosts = [host for host in dict.fromkeys(waiting) if host]
        # The lines of two agents may be mixed. Then each rank has all their hosts, until the last has given its rank.
        waiting.append("")
        if 2 * waiting.count("") >= len(waiting):
            del self._open_blocks[origin.task, origin.word]
        self._link(Link.FIRST_RANK, rank - local_rank, *hosts)
        for each in range(rank - local_rank, rank + 1):
            self._link(Link.RANK, each, *hosts)
            if origin.task is not None:
                self._note_task(each, origin.task)

    def read_nccl_rank(self, match: re.Match[str], origin: Origin) -> None:
        size = int(match["size"])
        if size > self._communicator:
            for rank in range(min(self._communicator, MAX_LINKS)):
                self._links.pop((Link.NCCL_RANK, rank), None)
            self._communicator = size
        if size == self._communicator and origin.host:
            self._link(Link.NCCL_RANK, int(match["rank"]), short_name(origin.host))

    def read_nccl_address(self, match: re.Match[str], origin: Origin) -> None:
        if origin.host:
            self._link(Link.ADDRESS, match["address"], short_name(origin.host))

    def read_mpi_rank(self, match: re.Match[str], _: Origin) -> None:
        self._link(Link.MPI_RANK, int(match["rank"]), self._add_host(match["host"], failed=True))

    def read_pdsh_exit(self, match: re.Match[str], _: Origin) -> None:
        self._add_host(match["host"], failed=True)

    def read_first_host(self, match: re.Match[str], _: Origin) -> None:
        self._add_host(match["host"])

    def read_deepspeed_ranks(self, match: re.Match[str], _: Origin) -> None:
        self.launcher = True
        for name, ranks in re.findall(r"'([\w.-]+)': \[([\d, ]+)\]", match[0]):
            for rank in numbers_in(ranks):
                self._link(Link.RANK, rank, self._add_host(name))

    def read_stated_rank(self, match: re.Match[str], _: Origin) -> None:
        if looks_like_host(host := short_name(match["host"])) and not re.search(r"(?i)(?:local|node).rank", match[0]):
            self._link(Link.STATED_RANK, int(match["rank"]), host)

    def read_launcher(self, _: re.Match[str], __: Origin) -> None:
        self.launcher = True

"""Takes apart the prefixes that launchers and libraries put before a line, to tell who printed it."""

import re
from typing import NamedTuple

_PREFIX = re.compile(
    r"""\ *(?:
      (?P<task>\d{1,6}):(?:\ |$|(?=\[))                                      # srun --label
    | \[\d+,(?P<mpi>\d{1,6})\]\ ?<std\w+>:                                   # Open MPI 4
    | \[[\w.@-]+,(?P<prte>\d{1,6})\]\ ?<std\w+>:                             # Open MPI 5
    | \[(?P<hydra>\d{1,6})\](?:<std\w+>:|\ )                                 # MPICH, Horovod
    | \[rank:?\ ?(?P<rank>\d{1,6})\]:?                                       # PyTorch
    | \[(?P<role>[A-Za-z][\w.-]*):(?:(?P<role_local>\d{1,2})\]:|\d+(?:\ *:\w+)*\ *\])  # torchrun --role, Open MPI, UCX
    | \[[A-Za-z_]+(?P<local>\d{1,2})\]:                                      # torchrun
    | \[pod/(?P<pod>[\w.-]+)/[\w.-]+\]                                       # kubectl logs --prefix
    | \([^()]{0,80}?pid=\d+(?:,\ ip=(?P<ip>[\d.]+))?\)                       # Ray, vLLM
    | \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d[\d.,:+Z]*\]?                     # a time
    | \[\d{10}\.\d+\]                                                        # UCX's time
    | (?P<pals>nid\d+|x\d+c\d+s\d+b\d+n\d+)(?:\.[\w.-]+)?\ \d{1,6}:[ ]       # HPE Cray's mpiexec --label
    | slurmstepd-(?P<stepd>[\w.-]+):[ ]
    | (?P<tester>[\w.-]+):\ (?=Test\ (?:CUDA|NCCL)\ failure)                 # nccl-tests
    | (?P<word>[A-Za-z0-9][\w.-]*):(?:\ |$)                                  # pdsh, or just a word
    )""",
    re.VERBOSE | re.ASCII,
)
ADDRESS = re.compile(r"\d+(?:\.\d+){3}")
_NCCL = re.compile(r":\d+:\d+ \[\d+\] (?:(?P<info>NCCL INFO)|(?:\S+ ){0,2}NCCL WARN)")
_NAME_BEFORE = re.compile(r"[\w.-]{0,253}", re.ASCII)  # it is matched against reversed text
_SPLICE = re.compile(r"\[rank\d+\]:|\[[\w.:-]+\d\]:(?=\[rank)|\[default\d+\]:|\[\d+,\d+\]<std|slurmstepd-")
_MESSAGE = r"(?=slurmstepd|\[rank|\[default|[\w.]+Error|Unable|Failed)"
_SPLICED_TASK = re.compile(rf"(?:(?<=[\])'])|(?<=[a-z]\.)) *\d{{1,6}}: {_MESSAGE}")
# After any other text, a number may be a task's label, or the end of that text, or both.
_NUMBER_BEFORE_MESSAGE = re.compile(rf"\d: {_MESSAGE}")
_OWN_NUMBER = re.compile(r"(?i)\b(?:rank|gpu|device|cuda|worker|process|error|errno|line|step|iteration)[ :]?\d+\Z")
# In any other process group, the number counts only that group's ranks.
_WORLD_RANK = re.compile(r"\[(?:PG (?:ID )?0\b[^\]]{0,40})?Rank (\d{1,6})\]")
_NO_HOST = re.compile(
    r"(?:python|rank|task|step|epoch|iter|proc|process|cuda|device|gpu|nvidia|card|hsn|ib|eth|default)[_-]?\d"
    r"|(?:python|rank|task|step|epoch|iter|cuda|mlx|nvme|pid|torch).*|.*\.(?:py|sh|cc?|cpp|cu|h|so|log)|.*_.*"
    r"|.*(?:Error|Exception|Warning).*",
)


class Origin(NamedTuple):
    """What a line says about the process that printed it."""

    host: str = ""
    word: str = ""  # it stands where pdsh puts a host's name, but may be any word
    spliced: str = ""  # it ends with a host's name, but may start with another line's text
    task: int | None = None  # srun's, which may run many ranks
    rank: int | None = None
    mpi_rank: int | None = None
    local_rank: int | None = None


def looks_like_host(word: str) -> bool:
    return word[:1].isalpha() and any(map(str.isdigit, word)) and not _NO_HOST.fullmatch(word)


def parse_origin(text: str, at: int) -> tuple[Origin, int]:
    """Who printed the text at this position of a line, and where that message starts."""
    origin, start = _prefixes(text, 0, at)
    origin, start = _after_further_label(text, origin, start, at)
    if splices := [splice.start() for splice in _SPLICE.finditer(text, start, at)]:
        # The ranks of one task share its label.
        inner, end = _prefixes(text, splices[0], at)
        if end <= splices[-1]:
            inner, end = _prefixes(text, splices[-1], at)
        origin, start = inner._replace(task=origin.task, word=origin.word), end
    headers = [header for header in _NCCL.finditer(text, start) if header.start() <= at] if "NCCL " in text else []
    if headers:
        header = headers[-1]
        before = text[start : header.start()]
        name = (_NAME_BEFORE.match(before[::-1]) or [""])[0][::-1]
        if not (header["info"] and re.search("Error: |NVML", text[header.end() : at])):
            if before.strip() == name:
                return origin._replace(host=name), start
            return Origin(spliced=name, task=origin.task, word=origin.word), header.start() - len(name)
        return Origin(task=origin.task, word=origin.word), header.end()
    if origin.rank is None and (rank := _WORLD_RANK.search(text, start, at)):
        origin = origin._replace(rank=int(rank[1]))
    return origin, start


def _after_further_label(text: str, origin: Origin, start: int, at: int) -> tuple[Origin, int]:
    """Who printed the rest of a line into which another label of srun or pdsh is spliced."""
    if origin.task is not None:
        if labels := [label for label in _SPLICED_TASK.finditer(text, start) if label.end() <= at]:
            origin, start = _prefixes(text, labels[-1].start(), at)
        for number in reversed(list(_NUMBER_BEFORE_MESSAGE.finditer(text, start))):
            end = number.start() + 1
            if number.end() <= at and not _OWN_NUMBER.search(text, max(start, end - 20), end):
                return _prefixes(text, number.end(), at)
        if labels:
            return origin, start
    if looks_like_host(origin.word):
        alike = re.sub(r"\d+", r"\\d+", re.escape(origin.word))
        if names := list(re.compile(rf"{alike}: ").finditer(text, start, at)):
            return _prefixes(text, names[-1].start(), at)
    return origin, start


def _prefixes(text: str, start: int, limit: int) -> tuple[Origin, int]:
    host = word = ""
    task = rank = mpi_rank = local_rank = None
    labelled = False  # the labels of srun and pdsh come first
    while (prefix := _PREFIX.match(text, start)) and prefix.end() <= limit:
        name = prefix.lastgroup
        value = prefix[name] if name else ""
        if name == "word":
            if labelled or word or not (value.islower() or looks_like_host(value) or ADDRESS.fullmatch(value)):
                break
            word = value
        elif name == "task":
            if labelled or task is not None:
                break
            task = int(value)
        elif name == "rank":
            rank = int(value)
        elif name in ("mpi", "prte", "hydra"):
            mpi_rank = int(value)
        elif name == "local":
            local_rank = int(value)
        elif name == "role_local":
            host, local_rank = prefix["role"], int(value)
        elif name:
            host = value
        labelled |= name not in (None, "word", "task")
        start = prefix.end()
    return Origin(host, word, "", task, rank, mpi_rank, local_rank), start

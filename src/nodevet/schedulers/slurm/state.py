"""Parses what Slurm shows of a node and its jobs. It reads text, as the JSON differs between releases."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from nodevet.errors import BadInput

NODE_FORMAT = "NodeList:|,StateComplete:|,Features:|,features_act:|,Gres:|,TimeStamp:|,Reason:"
JOB_FORMAT = "JobArrayID:|,State:|,BatchFlag:|,Requeue:|,RestartCnt:"
RUN_FORMAT = "JobID:|,State:|,BatchFlag:|,Requeue:|,RestartCnt:|,StartTime:|,BatchHost:|,JobArrayID:"
NO_LIMIT = 65534  # how Slurm shows a timeout that is not set
_BASE_STATES = {"idle", "mixed", "allocated", "down", "error", "future", "unknown"}
_NOT_WHOLE_GPUS = re.compile(r"\b(shard|mps)\b|\dg\.\d+gb")


class SlurmError(Exception):
    """Slurm could not be asked, refused, or said something that makes no sense."""


class SlurmNode(NamedTuple):
    state: frozenset[str]  # the base state and its flags, known to us or not
    reason: str = ""
    since: int = 0  # when the reason was set
    available: tuple[str, ...] = ()
    active: tuple[str, ...] = ()
    gres: str = ""
    adopted: bool = False  # the drain is ours, although the reason is Slurm's

    def has(self, *words: str) -> bool:
        return not self.state.isdisjoint(words)

    @property
    def out(self) -> bool:
        return self.has("drain", "down", "fail")

    @property
    def rebooting(self) -> bool:
        return self.has("reboot_requested", "reboot_issued")

    @property
    def waking(self) -> bool:
        """Whether power saving still waits for slurmd. A drain then ends the jobs that wait for the node."""
        return self.has("powering_up", "powered_down")

    @property
    def counts_gpus(self) -> bool:
        """Whether Slurm's numbers for this node's GPUs stand for whole devices."""
        return bool(re.search(r"(^|,)gpu\b", self.gres)) and not _NOT_WHOLE_GPUS.search(self.gres)


class SlurmJob(NamedTuple):
    id: str
    state: str
    requeueable: bool
    restarts: int


class SlurmRun(NamedTuple):
    """A job's latest run, which may have ended."""

    id: str  # a task's is 7_3, since one task's own number stands for the whole array
    state: str
    requeueable: bool
    restarts: int
    started: int  # 0 if it has not
    batch_host: str


def parse_node(text: str, name: str) -> SlurmNode:
    """Parses the node's first row from `sinfo`. Each partition has one, and a reason may run over several lines."""
    row = next((line for line in text.split("\n") if line.startswith(f"{name}|")), "")
    if not row:
        raise SlurmError(f"sinfo shows no node {name}; agent.node must be its NodeName, and in a partition")
    fields = [field.strip() for field in row.split("|", 6)]
    if len(fields) < 7 or not _BASE_STATES & (state := frozenset(re.findall(r"[a-z_]+", fields[1].lower()))):
        raise SlurmError(f"cannot make sense of sinfo's {row[:200]!r}")
    available, active, gres, since, reason = ("" if field in ("(null)", "none") else field for field in fields[2:])
    when = int(since) if re.fullmatch(r"\d{1,12}", since) else 0
    return SlurmNode(state, reason, when, _split_list(available), _split_list(active), gres)


def parse_jobs(text: str) -> list[SlurmJob]:
    jobs = []
    for line in text.split():
        if not (match := re.fullmatch(r"(\d+(?:[_+]\d+)?)\|(\w+)\|(\d{1,9})\|(\d{1,9})\|(\d{1,9})", line)):
            raise SlurmError(f"cannot make sense of squeue's {line[:200]!r}")
        jobs.append(SlurmJob(match[1], match[2], bool(int(match[3]) and int(match[4])), int(match[5])))
    return jobs


def parse_run(text: str, job: str) -> SlurmRun | None:
    """Parses the job's row from `squeue`, which shows a whole array for the id of one of its tasks."""
    fields = r"\|(\w+)\|(\d{1,9})\|(\d{1,9})\|(\d{1,9})\|([^|\s]*)\|([^|\s]*)\|(\d+_\d+)?"
    if not (match := re.search(f"^{re.escape(job)}{fields}", text, re.MULTILINE)):
        return None
    started = int(match[5]) if re.fullmatch(r"\d{1,12}", match[5]) else 0
    return SlurmRun(match[7] or job, match[1], bool(int(match[2]) and int(match[3])), int(match[4]), started, match[6])


def parse_job_gpus(text: str, name: str) -> list[str] | None:
    """The indexes of a job's GPUs on this node, from `scontrol -d show job`. None if it doesn't say."""
    from nodevet.config import hosts

    # A job's name or comment may hold such a line too, so no range is taken on trust.
    lines = re.findall(r"^[ \t]+Nodes=(\S+) CPU_IDs=.* GRES\w*=(.*)$", text, re.MULTILINE)
    try:
        hosts.expand(",".join(nodes for nodes, _ in lines))  # the limit is for all lines together
        here = [gres for nodes, gres in lines if name.lower() in hosts.expand(nodes)]
        spans = re.findall(r"\bgpu[^(,]{0,99}\(IDX:(\d+(?:[,-]\d+)*)\)", ",".join(here))
        if not here or (not spans and "gpu" in ",".join(here)):
            return None
        return hosts.expand(",".join(f"[{span}]" for span in spans))
    except BadInput:
        return None


def parse_config(text: str) -> dict[str, str]:
    """Parses `scontrol show config`, with keys in lower case. `Prolog[0]` and `Prolog[1]` are joined."""
    config: dict[str, str] = {}
    for key, value in re.findall(r"^(\w+)(?:\[\d+\])? *= *(.*)$", text, re.MULTILINE):
        if value.strip() not in ("", "(null)"):
            config[key.lower()] = ",".join(filter(None, (config.get(key.lower()), value.strip())))
    return config


def number_in(config: Mapping[str, str], key: str) -> int:
    """The number that a setting begins with, or 0 if it is not set."""
    match = re.match(r"\d{1,18}", config.get(key.lower(), ""))
    return int(match[0]) if match and int(match[0]) < NO_LIMIT else 0


def prolog_limit_key(config: Mapping[str, str]) -> str:
    return "PrologTimeout" if config.get("prologtimeout") else "PrologEpilogTimeout"  # the first is new in 25.05


def saves_power(config: Mapping[str, str]) -> bool:
    return bool(config.get("resumeprogram") and config.get("suspendprogram"))


def find_release(text: str) -> tuple[int, int] | None:
    """The release in a text such as `24.11` or `slurm 24.11.5`."""
    found = re.search(r"\b(\d\d)\.(\d\d?)\b", text)
    return (int(found[1]), int(found[2])) if found else None


def includes_code(codes: str, code: int) -> bool:
    """Whether a list of exit codes, such as `1-9,75`, includes this one."""
    return any(int(low) <= code <= int(high or low) for low, high in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", codes))


def _split_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))

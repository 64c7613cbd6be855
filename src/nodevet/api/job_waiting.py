"""Waits until the last job has ended on a node in maintenance, or on many."""

import time
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import asdict, replace

from nodevet.api.client import Client
from nodevet.api.fleet import JobGroup, Receipt
from nodevet.api.hub_client import HubClient
from nodevet.config.hosts import expand, fold
from nodevet.errors import NoAnswer
from nodevet.model import JobCount, JobCountState, Verdict

FIRST_COUNT_WITHIN = 10.0  # seconds
PATIENCE = 120.0  # seconds for which the count may be unknown, as during a restart
AGENT_PAUSE, HUB_PAUSE = 0.5, 2.0  # seconds between questions
_UNSURE = JobCountState.COUNTING, JobCountState.UNKNOWN


def find_job_count(verdict: Verdict) -> JobCount | None:
    """The verdict's count, or None if the node is not in maintenance."""
    return (verdict.jobs or JobCount.unsupported("agent")) if verdict.maintenance else None


def await_first_count(client: Client, verdict: Verdict) -> Verdict:
    """Gives the agent a few seconds to count, and returns its latest verdict."""
    deadline = time.monotonic() + FIRST_COUNT_WITHIN
    while verdict.jobs and verdict.jobs.state is JobCountState.COUNTING and time.monotonic() < deadline:
        time.sleep(0.1)
        try:
            verdict = client.verdict()
        except NoAnswer:  # the maintenance has begun all the same
            break
    return verdict


def wait_for_node(client: Client, verdict: Verdict, patience: float, report: Callable[[JobCount], None]) -> Verdict:
    """Returns the verdict once the node is idle, or waiting is of no more use. Meanwhile it reports each count."""
    waiting = _Waiting(patience)
    while (jobs := find_job_count(verdict)) and waiting.goes_on([jobs]):
        report(jobs)
        time.sleep(AGENT_PAUSE)
        try:
            verdict = client.verdict()
        except NoAnswer as error:
            verdict = replace(verdict, jobs=JobCount.unknown("", str(error)))
    return verdict


def with_job_counts(receipt: Receipt) -> Receipt:
    """The receipt of an order that began maintenance. An older hub's `done` says nothing about jobs."""
    if receipt.jobs is not None:
        return receipt
    names = expand(f"{receipt.done},{receipt.unchanged},{receipt.waiting}")
    return replace(receipt, done="", unchanged="", jobs=_one_group(JobCount.unsupported("hub"), names))


def wait_for_fleet(
    client: HubClient, receipt: Receipt, patience: float, report: Callable[[Sequence[JobGroup]], None]
) -> Receipt:
    """Like `wait_for_node`, for the nodes of a receipt. Returns the receipt as it stands at the end."""
    groups, waiting = receipt.jobs or (), _Waiting(patience)
    lists = receipt.done, receipt.unchanged, receipt.waiting, receipt.ended, *(group.hosts for group in groups)
    names = {name for hosts in lists for name in expand(hosts)}
    while waiting.goes_on(groups):
        report(groups)
        time.sleep(HUB_PAUSE)
        groups = _ask_hub(client, names)
    listed = {name: group.state for group in groups for name in expand(group.hosts)}
    idle = {name for name, state in listed.items() if state is JobCountState.IDLE}
    unheard = [name for name in expand(receipt.waiting) if listed.get(name) in _UNSURE]
    ended = fold(names - listed.keys())
    return replace(receipt, message="", done=fold(idle), unchanged="", waiting=fold(unheard), jobs=groups, ended=ended)


def _ask_hub(client: HubClient, names: set[str]) -> tuple[JobGroup, ...]:
    try:
        status = client.status(nodes=False)  # of all: a host list may be too long for a URL, or name a forgotten node
    except NoAnswer as error:
        return _one_group(JobCount.unknown("", str(error)), names)
    if status.trouble:
        return _one_group(JobCount.unknown("", f"the hub {status.trouble}"), names)
    if status.jobs is None:
        return _one_group(JobCount.unsupported("hub"), names)
    members = ((group, names.intersection(expand(group.hosts))) for group in status.jobs)
    return tuple(replace(group, nodes=len(hosts), hosts=fold(hosts)) for group, hosts in members if hosts)


def _one_group(jobs: JobCount, names: Collection[str]) -> tuple[JobGroup, ...]:
    return (JobGroup(**asdict(jobs), nodes=len(names), hosts=fold(names)),) if names else ()


class _Waiting:
    """Decides whether to go on: for as long as jobs run, and for `patience` seconds while that is not known."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._last_known = time.monotonic()

    def goes_on(self, counts: Sequence[JobCount]) -> bool:
        states = {each.state for each in counts}
        if JobCountState.RUNNING in states:
            self._last_known = time.monotonic()
            return True
        return not states.isdisjoint(_UNSURE) and time.monotonic() - self._last_known < self._patience

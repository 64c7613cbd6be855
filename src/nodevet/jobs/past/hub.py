"""Asks the hub about a job's nodes. It needs only the status and the history, which every release has."""

from collections.abc import Sequence
from datetime import datetime
from itertools import chain

from nodevet.api.fleet import NodeEvent, NodeStatus
from nodevet.api.hub_client import HubClient
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.jobs.past.history import NodeHistory
from nodevet.jobs.past.question import RECORDING, AnswerSource, NodeAnswer, RunQuestion
from nodevet.model import EventType

AT_ONCE = 500  # nodes in one request, whose length is limited


def ask_hub(hub: HubClient, nodes: Sequence[str], question: RunQuestion) -> dict[str, NodeAnswer]:
    """The answers for the nodes that the hub knows. It blocks."""
    names = [node.lower() for node in nodes]
    lists = [hosts.fold(names[start : start + AT_ONCE]) for start in range(0, len(names), AT_ONCE)]
    statuses = _read_statuses(hub, lists)
    events: dict[str, list[NodeEvent]] = {name: [] for name in names}
    for each in lists:
        # All of it, as a fault may be much older than the job. An older hub sends the jobs too.
        others = (event for event in hub.history(each, jobs=False) if event.type is not EventType.JOB)
        recent = hub.history(each, question.end - RECORDING, question.end + RECORDING)
        for event in chain(others, filter(question.is_recorded_by, recent)):
            events[event.node].append(event)
    answers = {}
    for node, name in zip(nodes, names, strict=True):
        if status := statuses.get(name):
            history = NodeHistory(status, sorted(events[name], key=lambda event: event.time))
            answers[node] = history.answer(node, AnswerSource.HUB, question)
    return answers


def find_job_events(hub: HubClient, question: RunQuestion, since: datetime, until: datetime) -> list[NodeEvent]:
    """The events that tell of this job's ends, from any node. It blocks."""
    return [event for event in hub.history("", since, until) if question.is_recorded_by(event)]


def _read_statuses(hub: HubClient, lists: Sequence[str]) -> dict[str, NodeStatus]:
    try:
        return {status.node: status for each in lists for status in hub.status(each).nodes}
    except BadInput:  # it doesn't know one of them
        return {status.node: status for status in hub.status().nodes}

"""Asks the agents of a job's nodes directly, wherever `--endpoint` and `--config` lead from here."""

import contextlib
import os
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from nodevet.api import gate, last_verdict
from nodevet.api.client import Client
from nodevet.api.endpoint import Endpoint, Tls, client_tls, configured, discover
from nodevet.config import Document
from nodevet.errors import NodevetError, NotPermitted
from nodevet.jobs.past.history import NodeHistory
from nodevet.jobs.past.question import RECORDING, AnswerSource, NodeAnswer, RunQuestion, answer_question
from nodevet.model import Event


@dataclass(frozen=True)
class AgentFinder:
    """The options as they were given. `%n` in them stands for each node."""

    config: str | None
    endpoint: str | None
    tls: Tls | None
    timeout: float

    @property
    def is_for_each_node(self) -> bool:
        return "%n" in (self.endpoint or self.config or "")

    @cached_property
    def only_agent(self) -> tuple[Endpoint, str] | None:
        """Where there is no `%n` for it: the agent that any other command would ask, and the name of its node."""
        with contextlib.suppress(NodevetError):
            config = self._config_of(gate.this_node())
            if not self.is_for_each_node:
                where = Endpoint.parse(self.endpoint) if self.endpoint else discover(config)
                with self._open(where, config) as client:
                    return where, client.verdict().node
        return None

    def ask(self, node: str, question: RunQuestion) -> NodeAnswer | None:
        """The node's answer, or None if there is no way to its agent from here. It blocks."""
        where, gpus = None, question.gpus.get(node)
        try:
            if not (where := self._find(node)):
                return None
            with self._open(where, self._config_of(node)) as client:
                if not self._is_agent_of(client, node):
                    return None
                events = client.history(question.end - RECORDING, question.end + RECORDING)
                return answer_question(
                    node, AnswerSource.AGENT, question, events, lambda since, until: client.blame(since, until, gpus)
                )
        except NodevetError as error:
            # Without its folder, the socket is one that only the node itself sees.
            expected = where and (where.host or os.path.isdir(os.path.dirname(where.path) or "."))
            suspect = bool(expected) and error.exit_status == gate.NO_ANSWER and not isinstance(error, NotPermitted)
            absent = NodeAnswer(node=node, source=AnswerSource.NONE, reason=str(error), suspect=suspect)
            return (where and _from_last_verdict(node, where, question)) or absent

    def history(self, node: str, since: datetime, until: datetime) -> list[Event]:
        """The node's events, or none if its agent can't be asked. It blocks."""
        with contextlib.suppress(NodevetError):
            if where := self._find(node):
                with self._open(where, self._config_of(node)) as client:
                    return list(client.history(since, until)) if self._is_agent_of(client, node) else []
        return []

    def _config_of(self, node: str) -> Path | None:
        return Path(self.config.replace("%n", node)) if self.config else None

    def _find(self, node: str) -> Endpoint | None:
        if not self.is_for_each_node:
            return self.only_agent[0] if self.only_agent and is_same_node(self.only_agent[1], node) else None
        if self.endpoint:
            return Endpoint.parse(self.endpoint.replace("%n", node))
        # If the files name no socket, they all mean the usual one, which here is this node's.
        named = configured(Document.load(self._config_of(node), trusted=False))
        if named and (named.host or node in named.path):
            return named
        return (named or discover(self._config_of(node))) if is_same_node(gate.this_node(), node) else None

    def _is_agent_of(self, client: Client, node: str) -> bool:
        return bool(self.endpoint) or is_same_node(client.verdict().node, node)

    def _open(self, where: Endpoint, config: Path | None) -> Client:
        tls = self.tls or (client_tls(config) if where.host else None)
        address = str(where) if where.host else f"unix://{where}"
        return Client(address, tls=tls, timeout=min(self.timeout, gate.QUICK_TIMEOUT))


def is_same_node(one: str, other: str) -> bool:
    """Whether two names mean one node. One of them may lack the domain."""
    one, other = sorted((one.lower(), other.lower()), key=len)
    return one in (other, other.partition(".")[0])


def _from_last_verdict(node: str, where: Endpoint, question: RunQuestion) -> NodeAnswer | None:
    """What an absent agent has left beside its socket can blame the node, but can't clear it."""
    for last in last_verdict.read_all([where.path]).values():
        answer = NodeHistory(last.verdict, []).answer(node, AnswerSource.AGENT, question)
        if answer.faults:
            return answer
    return None

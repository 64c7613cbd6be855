"""Asks the agents and the hub at once, under one deadline."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TypeVar

from nodevet.api.hub_client import HubClient
from nodevet.config import Duration
from nodevet.errors import NodevetError, TimedOut
from nodevet.jobs.past.agents import AgentFinder
from nodevet.jobs.past.hub import ask_hub, find_job_events
from nodevet.jobs.past.question import AnswerSource, NodeAnswer, RunQuestion
from nodevet.model import Event
from nodevet.runtime.threads import in_thread

AT_ONCE = 256  # agents; each takes a thread and a file descriptor
T = TypeVar("T")


@dataclass(frozen=True)
class NodeSources:
    """The ways to a job's nodes that need no scheduler."""

    agents: AgentFinder
    hub: HubClient | None

    async def ask(self, nodes: Sequence[str], question: RunQuestion) -> dict[str, NodeAnswer]:
        """An answer for each node. Its source is `none` if the node could not be asked."""
        turns = asyncio.Semaphore(AT_ONCE)

        async def ask_agent(node: str) -> NodeAnswer | None:
            try:
                return await self._in_time(partial(self.agents.ask, node, question), f"the agent of {node}", turns)
            except TimedOut as error:
                return NodeAnswer(node=node, source=AnswerSource.NONE, reason=str(error), suspect=True)

        async def ask_the_hub() -> tuple[dict[str, NodeAnswer], str]:
            if not self.hub:
                return {}, "there is no hub, and no --endpoint leads to its agent"
            try:
                known = await self._in_time(partial(ask_hub, self.hub, nodes, question), "the hub")
            except NodevetError as error:
                return {}, str(error)
            return known, "the hub does not know it"

        of_hub = asyncio.create_task(ask_the_hub())
        direct = dict(zip(nodes, await asyncio.gather(*map(ask_agent, nodes)), strict=True))
        answers = {node: each for node, each in direct.items() if each and each.source is not AnswerSource.NONE}
        if len(answers) == len(nodes):
            of_hub.cancel()
            return answers
        known, why_not = await of_hub
        for node in [node for node in nodes if node not in answers]:
            failed, second_hand = direct[node], known.get(node)
            # The hub takes a while to miss a node that has died.
            if second_hand and (second_hand.faults or second_hand.suspect or not (failed and failed.suspect)):
                answers[node] = second_hand
            else:
                answers[node] = failed or NodeAnswer(node=node, source=AnswerSource.NONE, reason=why_not)
        return answers

    async def find_ends(
        self, nodes: Sequence[str], question: RunQuestion, since: datetime, until: datetime
    ) -> list[tuple[str, Event]]:
        """The events by which these nodes have recorded an end of the job, oldest first."""
        found: dict[tuple[str, int], Event] = {}
        names, turns = {node.lower(): node for node in nodes}, asyncio.Semaphore(AT_ONCE)

        async def read_agent(node: str) -> None:
            with contextlib.suppress(TimedOut):
                events = await self._in_time(partial(self.agents.history, node, since, until), node, turns)
                found.update({(node, event.id): event for event in events if question.is_recorded_by(event)})

        async def read_hub(hub: HubClient) -> None:
            with contextlib.suppress(NodevetError):
                events = await self._in_time(partial(find_job_events, hub, question, since, until), "the hub")
                found.update({(names[event.node], event.id): event for event in events if event.node in names})

        await asyncio.gather(*map(read_agent, nodes), *([read_hub(self.hub)] if self.hub else []))
        return sorted(((node, event) for (node, _), event in found.items()), key=lambda each: each[1].time)

    async def _in_time(self, work: Callable[[], T], who: str, turns: asyncio.Semaphore | None = None) -> T:
        try:
            async with asyncio.timeout(self.agents.timeout), turns or contextlib.nullcontext():
                return await in_thread(work)
        except TimeoutError:
            raise TimedOut(f"{who} did not answer within {Duration(self.agents.timeout)}") from None

"""What the node is made of, for the hub to compare with its peers."""

import contextlib
from collections.abc import AsyncIterator

from nodevet.agent.core import Agent


class NodeFacts:
    def __init__(self, agent: Agent) -> None:
        self.latest: dict[str, str] = {}  # replaced, and never changed in place
        self._agent = agent

    @contextlib.asynccontextmanager
    async def kept_current(self) -> AsyncIterator[None]:
        yield

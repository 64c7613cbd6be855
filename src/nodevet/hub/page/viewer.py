"""Who looks at the page, and what they may be shown."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import sqlalchemy as sa

from nodevet.api.fleet import IncidentStatus, OperatorNote
from nodevet.errors import StoreError
from nodevet.hub import status
from nodevet.hub.core import Hub
from nodevet.hub.notes import NOTES

READ_TIMEOUT = 2.0  # seconds
T = TypeVar("T")


@dataclass(frozen=True)
class Viewer:
    hub: Hub
    guest: bool

    @property
    def notes(self) -> Mapping[str, Sequence[OperatorNote]]:
        """The operators' notes by node. A guest gets none."""
        return {} if self.guest else self.hub.view[NOTES]

    def incidents(self) -> tuple[IncidentStatus, ...]:
        return status.summary(self.hub.store, self.hub.view, self.hub.options, (), guest=self.guest).incidents

    async def read(self, query: Callable[[sa.Connection], T]) -> T | None:
        """Asks the database. None means that it did not answer, and a page then shows what it can without it."""
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                return await self.hub.store.read(query)
        except (StoreError, TimeoutError):
            return None

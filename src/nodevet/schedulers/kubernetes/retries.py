"""Back-off for one duty towards the API server. Only the start and the end of a spell of trouble are told."""

import random

from nodevet.agent.ledger import Ledger
from nodevet.schedulers.kubernetes.cluster import Trouble

LONGEST = 30.0  # seconds


class Retries:
    def __init__(self, ledger: Ledger, duty: str) -> None:
        self._ledger = ledger
        self._duty = duty
        self._troubles = 0  # in a row

    async def failed(self, trouble: Trouble) -> float:
        """The seconds to wait."""
        self._troubles += 1
        if self._troubles == 1:
            await self._ledger.tell("kubernetes-trouble", f"cannot {self._duty}: {trouble}; trying again")
        return trouble.retry_after + min(2.0 ** min(self._troubles - 1, 20), LONGEST) * random.uniform(0.5, 1)

    async def succeeded(self) -> None:
        if self._troubles:
            self._troubles = 0
            await self._ledger.tell("kubernetes-reached", f"can {self._duty} again")

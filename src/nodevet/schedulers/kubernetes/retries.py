"""Back-off for one duty towards the API server. Only the start and the end of a spell of trouble are told."""

from nodevet.agent.ledger import Ledger
from nodevet.runtime.backoff import backoff
from nodevet.schedulers.kubernetes.cluster import ApiServerError

LONGEST = 30.0  # seconds


class Retries:
    def __init__(self, ledger: Ledger, duty: str) -> None:
        self._ledger = ledger
        self._duty = duty
        self._troubles = 0  # in a row

    async def failed(self, trouble: ApiServerError) -> float:
        """The seconds to wait."""
        self._troubles += 1
        if self._troubles == 1:
            await self._ledger.record_event("kubernetes-trouble", f"cannot {self._duty}: {trouble}; trying again")
        return trouble.retry_after + backoff(self._troubles - 1, 1, LONGEST, jitter=0.5)

    async def succeeded(self) -> None:
        if self._troubles:
            self._troubles = 0
            await self._ledger.record_event("kubernetes-reached", f"can {self._duty} again")

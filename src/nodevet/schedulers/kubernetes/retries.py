"""Back-off for one kind of request to the API server. The history gets only the first failure and the recovery."""

from nodevet.agent.handle import AgentHandle
from nodevet.runtime.backoff import backoff
from nodevet.schedulers.kubernetes.errors import KubernetesError

LONGEST_PAUSE = 30.0  # seconds


class Retries:
    def __init__(self, handle: AgentHandle, action: str) -> None:
        self._handle = handle
        self._action = action
        self._failures = 0  # in a row

    async def failed(self, error: KubernetesError) -> float:
        """Counts a failure, and returns the seconds to wait."""
        self._failures += 1
        if self._failures == 1:
            await self._handle.record_event("kubernetes-trouble", f"cannot {self._action}: {error}; trying again")
        return error.retry_after + backoff(self._failures - 1, 1, LONGEST_PAUSE, jitter=0.5)

    async def succeeded(self) -> None:
        if self._failures:
            self._failures = 0
            await self._handle.record_event("kubernetes-reached", f"can {self._action} again")

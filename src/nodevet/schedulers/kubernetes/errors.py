"""The error of a call to the API server or the kubelet, and the back-off after one."""

from http import HTTPStatus

from nodevet.agent.handle import AgentHandle
from nodevet.model import one_line
from nodevet.runtime.backoff import backoff

LONGEST_PAUSE = 30.0  # seconds
READ_ONLY_PAUSE = 60.0  # seconds until observe mode tries a write again that it was refused


class KubernetesError(Exception):
    """A call failed or was refused. `status` is the API server's HTTP status, if it gave one."""

    def __init__(self, message: str, status: int = 0, retry_after: float = 0) -> None:
        super().__init__(one_line(message))
        self.status = status
        self.retry_after = retry_after


class Retries:
    """Back-off for one kind of request. The history gets only the first failure and the recovery."""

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


class ReadOnlyNotice:
    """Says once that observe mode may not write. Credentials for a trial often allow only reading."""

    def __init__(self, handle: AgentHandle) -> None:
        self._handle = handle
        self._given = False

    async def covers(self, error: KubernetesError) -> bool:
        """Whether the error is such a refusal. The history gets the first."""
        if error.status != HTTPStatus.FORBIDDEN or not self._handle.settings.observing:
            return False
        if not self._given:
            self._given = True
            message = f"observe mode lacks a right to lift what is ours, or to show what it would do: {error}"
            await self._handle.record_event("kubernetes-trouble", message)
        return True

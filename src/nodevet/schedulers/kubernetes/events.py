"""Repeats what matters in the node's history as Events, which `kubectl describe node` shows."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from nodevet.agent.handle import AgentHandle
from nodevet.api.privacy import public_event
from nodevet.model import NEW_NODE, Event, EventType, format_utc
from nodevet.runtime.rate_limit import TokenBucket
from nodevet.schedulers.kubernetes.api_server import CONFLICT, INVALID, ApiServer
from nodevet.schedulers.kubernetes.errors import KubernetesError, ReadOnlyNotice, Retries
from nodevet.schedulers.kubernetes.objects import KubeNode
from nodevet.schedulers.kubernetes.patches import as_reason

BURST, THEN_EVERY = 25, 10.0  # Events, and seconds
MAX_AGE = timedelta(hours=1)  # Kubernetes would have dropped it by then
_ACTIONS = {"repair": "Normal", "repair-failed": "Warning", "maintenance": "Normal"}
_ACTIONS |= {"capped": "Normal", "uncapped": "Warning"}
_ACTIONS |= {"kubernetes-evicted": "Normal", "kubernetes-marked-peers": "Normal", "kubernetes-not-evicted": "Warning"}
_ACTIONS |= {"kubernetes-replace": "Warning", "kubernetes-not-replaced": "Warning"}


def to_kubernetes_event(event: Event, node: KubeNode) -> dict[str, Any] | None:
    """The Kubernetes Event for an event of ours, or None if it is not worth one."""
    if event.code.startswith("kubernetes-"):  # whoever may read Events may read of pods, but not the note of a pause
        event = replace(event, message="".join(event.message.partition(" has paused the fleet")[:2]))
    else:
        event = public_event(event)
    about = f"{event.check}: {event.message} ({event.code} on {event.subject})"
    if event.type in (EventType.OPENED, EventType.CHANGED) and event.observed:
        # Neither a warning nor the fault's own reason, so that nothing that acts on Events takes it for a real one.
        kind, reason, message = "Normal", "FaultObserved", f"only observed: {about}"
    elif event.type in (EventType.OPENED, EventType.CHANGED) and event.capped:
        kind, reason, message = "Normal", "FaultCapped", f"kept in service: {about}"
    elif event.type in (EventType.OPENED, EventType.CHANGED):
        kind = "Normal" if event.code == NEW_NODE else "Warning"  # nothing is wrong with a node that is only new
        reason, message = as_reason(event.code), about
    elif event.type in (EventType.CLEARED, EventType.RETIRED):
        kind, reason, message = "Normal", "FaultCleared", about
    elif event.type is EventType.ACTION and event.code in _ACTIONS:
        kind, reason, message = _ACTIONS[event.code], as_reason(event.code.removeprefix("kubernetes-")), event.message
    else:
        return None
    name = node.metadata.name
    return {
        # The same on each try, so that a lost answer doubles nothing.
        "metadata": {"name": f"{name[:200].rstrip('.-')}.nodevet-{int(event.time.timestamp()):x}-{event.id}"},
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.metadata.uid},
        "source": {"component": "nodevet", "host": name},
        "type": kind,
        "reason": reason,
        "message": message,
        "count": 1,
        **dict.fromkeys(("firstTimestamp", "lastTimestamp"), format_utc(event.time)),
    }


class EventRecorder:
    def __init__(
        self, handle: AgentHandle, api: ApiServer, node: Callable[[], Awaitable[KubeNode]], read_only: ReadOnlyNotice
    ) -> None:
        self._handle = handle
        self._api = api
        self._node = node
        self._read_only = read_only
        self._retries = Retries(handle, "record Events")

    async def run(self) -> None:
        limit = TokenBucket(BURST, THEN_EVERY)
        async for event in self._handle.events():
            if await self._send(event):
                await limit.wait()

    async def _send(self, event: Event) -> bool:
        """Tries until the API server has the Event. Returns False if it had nothing to try."""
        while body := to_kubernetes_event(event, await self._node()):
            if datetime.now(UTC) - event.time > MAX_AGE:
                break
            try:
                await self._api.create_event(body)
            except KubernetesError as error:
                if await self._read_only.covers(error):
                    return True
                if error.status not in (CONFLICT, 400, INVALID):  # those would be refused for ever
                    await asyncio.sleep(await self._retries.failed(error))
                    continue
            await self._retries.succeeded()
            return True
        return False

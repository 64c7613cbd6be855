"""The pod condition `NodevetFault`, which tells a Job not to count the pod's end.

A pod's *own mark* is for a fault that hits the pod itself. A *peer mark* is for a fault that hits another pod of its
job. Its message lists *claims*: each faulty node, and the time at which that node's claim ends. So any agent can end a
mark whose writer has died, and one node's recovery leaves another's claim alone.
"""

import contextlib
import re
from collections.abc import Mapping
from datetime import datetime, timedelta

from nodevet.model import Fault, format_utc
from nodevet.schedulers.kubernetes.objects import Pod
from nodevet.schedulers.kubernetes.options import LONGEST_PEER_MARK
from nodevet.schedulers.kubernetes.patches import as_reason

POD_CONDITION = "NodevetFault"
PEER_REASON = "FaultOfPeer"  # the chart's admission policy names it too
UNMARK = {"type": POD_CONDITION, "$patch": "delete"}
Mark = dict[str, str]
_CLAIM = re.compile(r"([a-z0-9.-]{1,253}) \(until (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)\)")
_MAX_MESSAGE = 2000  # characters that are read; another node wrote them


def has_own_mark(pod: Pod) -> bool:
    shown = pod.status.condition(POD_CONDITION)
    return shown is not None and shown.status == "True" and shown.reason != PEER_REASON


def has_peer_mark(pod: Pod) -> bool:
    shown = pod.status.condition(POD_CONDITION)
    return shown is not None and shown.reason == PEER_REASON


def claims_on(pod: Pod) -> dict[str, datetime]:
    """When each node's claim ends, or has ended."""
    shown, claims = pod.status.condition(POD_CONDITION), {}
    if shown and shown.status == "True" and shown.reason == PEER_REASON:
        for node, until in _CLAIM.findall(shown.message[:_MAX_MESSAGE]):
            with contextlib.suppress(ValueError):
                claims[node] = datetime.fromisoformat(until)
    return claims


def live_claims(pod: Pod, now: datetime, *, without: str = "") -> dict[str, datetime]:
    """The claims that still hold. One that ends later than any agent would ask comes from a wrong clock."""
    latest = now + 2 * timedelta(seconds=LONGEST_PEER_MARK)
    return {node: until for node, until in claims_on(pod).items() if now < until <= latest and node != without}


def own_mark(fault: Fault | None, now: datetime) -> Mark:
    """The condition for a pod that this fault hits, or that none hits any longer."""
    if not fault:
        return _mark("False", "FaultCleared", "", now)
    reason = as_reason(fault.code)
    return _mark("True", "Fault" if reason == PEER_REASON else reason, f"{fault.check}: {fault.message}", now)


def peer_mark(claims: Mapping[str, datetime], now: datetime) -> Mark:
    """The condition with these claims. With none, it removes the condition."""
    nodes = ", ".join(f"{node} (until {format_utc(until)})" for node, until in sorted(claims.items()))
    return _mark("True", PEER_REASON, f"a fault hit another pod of this job, on {nodes}", now) if claims else UNMARK


def _mark(status: str, reason: str, message: str, now: datetime) -> Mark:
    words = {"status": status, "reason": reason, "message": message}
    return {"type": POD_CONDITION, **words, "lastTransitionTime": format_utc(now)}

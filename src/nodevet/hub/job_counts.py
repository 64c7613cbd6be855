"""The jobs that still run on the nodes in maintenance, as far as the hub can trust what it was told."""

from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import asdict, replace

from nodevet.api.fleet import JobGroup, Verb
from nodevet.api.privacy import public_job_count
from nodevet.config.hosts import fold
from nodevet.hub.cause_groups import common_message
from nodevet.hub.records import NODES, ORDERS
from nodevet.hub.storage import View
from nodevet.model import JobCount, one_line


def find_job_count(view: View, name: str, now: datetime) -> JobCount | None:
    """The node's count, or None if the node is not in maintenance."""
    if not (node := view[NODES].get(name)) or not node.in_maintenance(now):
        return None
    if node.silent or node.unconfirmed:
        return JobCount.unknown("", "the node is silent" if node.silent else "the hub can't tell the node's state")
    if node.name_clash:
        return JobCount.unknown("", "several agents report under the node's name")
    if any(order.verb == Verb.MAINTENANCE and order.changed is None for order in view[ORDERS].get(name, ())):
        return JobCount(reason="the node has not answered yet")  # its verdict may tell of an earlier maintenance
    if not node.verdict.maintenance:
        return None
    return node.verdict.jobs or JobCount.unsupported("agent")


def group_job_counts(view: View, names: Iterable[str], now: datetime, *, guest: bool = False) -> tuple[JobGroup, ...]:
    """Groups the nodes in maintenance by their count."""
    groups: dict[JobCount, dict[str, str]] = {}  # each node's reason
    for name in sorted(names):
        if jobs := find_job_count(view, name, now):
            jobs = public_job_count(jobs) if guest else jobs
            # A scheduler's error may name the node, which would give each node a group of its own.
            key = replace(jobs, reason=jobs.reason.replace(name, ""))
            groups.setdefault(key, {})[name] = one_line(jobs.reason)
    return tuple(
        JobGroup(**asdict(replace(jobs, reason=common_message({*said.values()}))), nodes=len(said), hosts=fold(said))
        for jobs, said in groups.items()
    )

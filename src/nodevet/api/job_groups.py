"""Sums up the hub's groups of job counts, for people."""

from collections.abc import Iterable

from msgspec.structs import replace

from nodevet.api.fleet import JobGroup
from nodevet.config.hosts import expand, fold
from nodevet.model import JobCount, JobCountState


def sum_job_groups(groups: Iterable[JobGroup]) -> list[tuple[JobCount, str]]:
    """Joins the groups that differ only in their count. Returns the sum of each kind's jobs, and its host list."""
    alike: dict[JobCount, list[JobGroup]] = {}
    for group in sorted(groups, key=lambda each: list(JobCountState).index(each.state)):
        alike.setdefault(JobCount(state=group.state, counted=group.counted, reason=group.reason), []).append(group)
    sums = []
    for kind, members in alike.items():
        total = sum((each.count or 0) * each.nodes for each in members)
        hosts = fold(name for each in members for name in expand(each.hosts))
        sums.append((replace(kind, count=total or members[0].count), hosts))
    return sums

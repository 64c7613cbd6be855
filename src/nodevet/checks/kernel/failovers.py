"""Applies a mount check's `fail_for` to the kernel's lines about its servers, so that both ride out a failover."""

from collections.abc import Sequence

from msgspec.structs import replace

from nodevet.checks.base import Check
from nodevet.host import Host, Unreadable, mounts
from nodevet.model import Finding, Outcome


async def extend_fail_for(findings: list[Finding], host: Host, checks: Sequence[Check]) -> list[Finding]:
    """Gives each lost file server the shortest `fail_for` among the mounts that it serves."""
    if not any(finding.shared for finding in findings):
        return findings
    fail_for_by_path: dict[str, float] = {}
    for check in checks:
        if check.kind == "mount" and not (check.deep or check.observes):
            path = str(getattr(check, "path", None) or "")  # "" stands for every mount with no check of its own
            fail_for_by_path[path] = min(check.fail_for, fail_for_by_path.get(path, check.fail_for))
    try:
        table = [mount for mount in (await mounts.table(host)).values() if mount.network]
    except Unreadable:
        table = []

    def extended(finding: Finding) -> Finding:
        if not (finding.shared and finding.outcome is Outcome.FAIL and finding.occurrence):
            return finding
        # The kernel may know a server by another name than the mount does. Then it can be any of that type.
        kind = finding.subject.partition(":")[0]
        served = [m for m in table if _serves(finding.subject, m)] or [m for m in table if m.type.startswith(kind)]
        waits = (fail_for_by_path.get(mount.path, fail_for_by_path.get("", 0.0)) for mount in served)
        fail_for = max(finding.occurrence.fail_for, min(waits, default=max(fail_for_by_path.values(), default=0.0)))
        return replace(finding, occurrence=replace(finding.occurrence, fail_for=float(fail_for)))

    return [extended(finding) for finding in findings]


def _serves(subject: str, mount: mounts.MountEntry) -> bool:
    kind, _, name = subject.partition(":")
    server, _, export = mount.source.partition(":/")
    if kind == "lustre":  # scratch-OST0001 is a target of mgs@o2ib:/scratch
        return mount.type == "lustre" and export.partition("/")[0] == name.rpartition("-")[0]
    return mount.type.startswith(kind) and server.strip("[]") == name

from collections.abc import AsyncIterator

from nodevet.checks import Check, Findings, HostPath, failed, passed, skipped
from nodevet.checks.storage import judge_path
from nodevet.config import Amount
from nodevet.host import Host, mounts
from nodevet.model import Finding, Subject


class DiskSpace(Check, tag="disk_space"):
    """A file system has room and inodes left. One that is read-only, or has no size, is skipped.

    Codes: `disk-full`, `inodes-full`, `mount-hung`, `mount-stale`.
    """

    path: HostPath
    """Any folder on the file system."""
    min_free: Amount = Amount.percent(2)
    """Space that users can still take, such as `5%` or `10GiB`."""
    min_free_inodes: Amount = Amount.percent(2)
    """A percentage or a number."""
    groups: tuple[str, ...] = ("storage",)

    async def run(self, host: Host) -> Findings:
        return await judge_path(self, host, self.path, self._judge)

    async def _judge(self, host: Host, path: str) -> AsyncIterator[Finding]:
        subject = Subject.mount(path)
        usage = await mounts.usage(host, path)
        mount = await mounts.find_mount(host, usage.path)
        if not usage.total or (mount and "ro" in mount.options):
            yield skipped(f"{path} is read-only or has no size", subject)
            return
        if lacks_room := usage.free < self.min_free.of(usage.total):
            yield failed(subject, "disk-full", f"{path} has {usage.free} free of {usage.total}, needs {self.min_free}")
        # File systems that make inodes as needed report none at all.
        if usage.inodes and usage.free_inodes < (needed := self.min_free_inodes.of(usage.inodes)):
            yield failed(subject, "inodes-full", f"{path} has {usage.free_inodes} inodes free, needs {needed}")
        elif not lacks_room:
            yield passed(subject, f"{path} has {usage.free} free of {usage.total}")

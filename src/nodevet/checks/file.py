import stat
from collections.abc import AsyncIterator
from enum import StrEnum

from nodevet.checks import Check, Findings, HostPath, failed, passed
from nodevet.checks.storage import judge_path
from nodevet.host import Host, mounts
from nodevet.model import Finding


class FileType(StrEnum):
    FILE = "file"
    DIR = "dir"
    CHAR = "char"
    BLOCK = "block"
    SOCKET = "socket"


_TYPES = {
    stat.S_IFREG: FileType.FILE,
    stat.S_IFDIR: FileType.DIR,
    stat.S_IFCHR: FileType.CHAR,
    stat.S_IFBLK: FileType.BLOCK,
    stat.S_IFSOCK: FileType.SOCKET,
}


class File(Check, tag="file"):
    """A file, folder, device node or socket exists. Symbolic links are followed.

    Codes: `file-missing`, `file-type`, `mount-hung`, `mount-stale`.
    """

    path: HostPath
    """Such as `/dev/nvidiactl`."""
    type: FileType | None = None
    """What it must be: `file`, `dir`, `char`, `block` or `socket`."""
    groups: tuple[str, ...] = ("storage",)

    async def run(self, host: Host) -> Findings:
        return await judge_path(self, host, self.path, self._judge, f"file:{self.path}")

    async def _judge(self, host: Host, path: str) -> AsyncIterator[Finding]:
        subject = f"file:{path}"
        try:
            found = _TYPES.get(stat.S_IFMT(await mounts.mode(host, path)), "fifo")
        except (FileNotFoundError, NotADirectoryError):
            yield failed(subject, "file-missing", f"{path} does not exist")
            return
        if self.type and found != self.type:
            yield failed(subject, "file-type", f"{path} is of type {found}, expected {self.type}")
        else:
            yield passed(subject, f"{path} exists")

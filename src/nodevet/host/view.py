"""The machine as a check sees it: under a root, for one round, until a deadline."""

import asyncio
import functools
import math
import os
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from nodevet.host import commands
from nodevet.host.children import Hung, Turns
from nodevet.host.probes import Probes

T = TypeVar("T")


class Unreadable(Exception):
    """A source is missing or makes no sense. That is never a value, and makes a check `unknown`."""


@dataclass(frozen=True)
class Folder:
    """A folder of sysfs, with the files that were asked for and could be read."""

    path: Path
    target: Path  # with symbolic links resolved
    files: dict[str, str]

    def number(self, name: str, base: int = 10) -> int | None:
        try:
            return int(self.files[name], base)
        except (KeyError, ValueError):
            return None


def clock() -> float:
    """Seconds that only go forward, and that compare between processes of one boot."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@functools.lru_cache(maxsize=256)
def _under(root: str, path: str) -> str:
    return os.path.normpath(os.path.join(root, path.lstrip("/")))


class Host:
    def __init__(
        self,
        root: Path = Path("/"),
        clock: Callable[[], float] = clock,
        driver_root: Path = Path("/"),
        turns: Turns | None = None,
    ) -> None:
        self.driver_root = driver_root  # where the NVIDIA driver's libraries and IMEX files are
        self.reset_wanted = False  # an open fault waits for a GPU reset, which any attached client would block
        self.root = Path(os.path.realpath(root))
        self.clock = clock
        self.deadline = math.inf  # on the event loop's clock
        self.turns = turns or Turns()
        self._probes = Probes(self.turns)
        self._round: dict[object, Any] = {}  # for each source, its task or its value

    def _view(self) -> Self:
        view = object.__new__(type(self))  # `copy.copy` takes several times as long, and each check needs a few
        vars(view).update(vars(self))
        return view

    def new_round(self) -> Self:
        """A view that has read nothing yet."""
        view = self._view()
        view._round = {}
        return view

    def within(self, seconds: float) -> Self:
        """A view of the same round whose probes and commands raise `Hung` after `seconds`."""
        view = self._view()
        view.deadline = asyncio.get_running_loop().time() + seconds
        return view

    def path(self, path: str | Path) -> str:
        """Where a path of the host is, for us."""
        return _under(str(self.root), str(path))

    def read(self, path: str) -> str:
        """Reads in this process: only for the kernel's files that cannot block."""
        with open(self.path(path), "rb", buffering=0) as file:
            return os.fsdecode(file.read())

    def read_once(self, source: Callable[[Self], T]) -> T:
        """Like `once`, for a source that only uses `read`, so that nobody has to wait for it."""
        if source not in self._round:
            self._round[source] = source(self)
        value: T = self._round[source]
        return value

    async def once(self, source: Callable[[Self], Coroutine[Any, Any, T]]) -> T:
        """What `source` gives, read once a round however many checks ask."""
        if source not in self._round:
            self._round[source] = asyncio.create_task(source(self))
            self._round[source].add_done_callback(lambda task: task.cancelled() or task.exception())
        task: asyncio.Task[T] = self._round[source]
        if not task.done():
            await asyncio.wait([task], timeout=self.deadline - asyncio.get_running_loop().time())
        if not task.done():
            raise Hung("")
        return task.result()

    async def probe(self, subject: str, function: str, *arguments: Any) -> Any:
        """Calls a function of `probe_child` in a child. While one is stuck on `subject`, raises `Hung` at once."""
        return await self._probes.call(subject, self.deadline, function, arguments)

    async def folders(self, pattern: str, *names: str, physical: bool = False) -> list[Folder]:
        """Reads sysfs, where a sick driver can block. A `*` may stand in any part of `pattern` and `names`.

        `physical` leaves out software devices and virtual functions, of which there can be hundreds.
        """
        found = await self.probe(pattern, "folders", self.path(pattern), names, physical)
        return [Folder(Path(path), Path(target), files) for path, (target, files) in found.items()]

    async def require_sysfs(self) -> None:
        """To call before saying that a device is missing."""
        if not await self.folders("/sys/*"):
            raise Unreadable(f"cannot tell which devices there are: {self.path('/sys')} is not mounted")

    async def which(self, program: str, search: str = "") -> str:
        """Where a program of this machine is, or ""."""
        try:
            return str(await self.probe(program, "which", program, search or os.environ.get("PATH") or os.defpath))
        except FileNotFoundError:
            return ""

    async def run(
        self, argv: Sequence[str], env: Mapping[str, str] = {}, subject: str = "", folder: Path = Path("/")
    ) -> commands.Completed:
        """Runs a program of this machine, whatever the root."""
        return await commands.run(self.turns, subject or repr(argv), argv, env, self.deadline, str(folder))

    def close(self) -> None:
        self._probes.close()

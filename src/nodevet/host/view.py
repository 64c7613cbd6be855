"""`Host`, through which checks read the machine."""

import asyncio
import functools
import math
import os
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar, TypeVarTuple, cast

from nodevet.host import commands, file_probes
from nodevet.host.probe_pool import ProbePool
from nodevet.host.subject_locks import SubjectLocks
from nodevet.host.workload import Workload
from nodevet.runtime.children import DYING, Hung

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
GRACE = 0.7  # the most seconds that waiting for a probe child adds to a deadline; a check may overrun by one


class Unreadable(Exception):
    """A source is missing or makes no sense. That is never a value, and makes a check `unknown`."""


class Folder(NamedTuple):
    """A folder of sysfs, with the files that were asked for and could be read."""

    path: Path
    target: Path  # with symbolic links resolved
    files: dict[str, str]

    def number(self, name: str, base: int = 10) -> int | None:
        try:
            return int(self.files[name], base)
        except (KeyError, ValueError):
            return None


class _SharedRead(Generic[T]):
    """A read that goes on for as long as any check waits for it."""

    def __init__(self, task: asyncio.Task[T]) -> None:
        self.task = task
        self.waiting = 0


def clock() -> float:
    """Seconds that only go forward, and that compare between processes of one boot."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@functools.lru_cache(maxsize=256)
def _under(root: str, path: str) -> str:
    return os.path.normpath(os.path.join(root, path.lstrip("/")))


class Host:
    """The machine as a check sees it: under a root, for one round, until a deadline."""

    def __init__(
        self,
        root: Path = Path("/"),
        clock: Callable[[], float] = clock,
        driver_root: Path | None = None,
        locks: SubjectLocks | None = None,
    ) -> None:
        self.driver_root = driver_root  # as configured, if at all; `current_driver_root` tells where the driver is
        self.reset_wanted = False  # an open fault waits for a GPU reset, which any attached client would block
        self.may_act = False  # the check runs in the agent, and is neither silenced nor only observed
        self.workload = Workload()
        self.term_grace = 0.0  # seconds that a program gets after SIGTERM; with 0 it is killed at once
        self.root = Path(os.path.realpath(root))
        self.clock = clock
        self.deadline = math.inf  # on the event loop's clock
        self._waited = 0.0  # seconds spent waiting for a probe child, which are not the subject's
        self.locks = locks or SubjectLocks()
        self._probes = ProbePool(self.locks)
        self._round: dict[object, Any] = {}  # for each source, its `_SharedRead` or its value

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
        view._waited = 0.0
        return view

    def path(self, path: str | Path) -> str:
        """The path under which we reach a path of the host."""
        return _under(str(self.root), str(path))

    def read(self, path: str) -> str:
        """Reads a file in this process. Use it only for the kernel's files that cannot block."""
        with open(self.path(path), "rb", buffering=0) as file:
            return os.fsdecode(file.read())

    def read_once(self, source: Callable[[Self], T]) -> T:
        """Like `once`, for a source that only uses `read`, so that nobody has to wait for it."""
        if source not in self._round:
            self._round[source] = source(self)
        value: T = self._round[source]
        return value

    async def once(self, source: Callable[[Self, *Ts], Coroutine[Any, Any, T]], *arguments: *Ts) -> T:
        """Calls `source(host, *arguments)` once a round however many checks ask. Each waits until its own deadline."""
        key = source, arguments
        if key not in self._round:
            self._round[key] = _SharedRead(asyncio.create_task(source(self.within(math.inf), *arguments)))
            self._round[key].task.add_done_callback(lambda task: task.cancelled() or task.exception())
        read: _SharedRead[T] = self._round[key]
        if not read.task.done():
            read.waiting += 1
            try:
                await asyncio.wait([read.task], timeout=self._due - asyncio.get_running_loop().time())
            finally:
                read.waiting -= 1
                if not read.waiting and read.task.cancel():
                    del self._round[key]
        if not read.task.done():
            raise Hung("")
        return read.task.result()

    async def probe(self, subject: str, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Calls a function of a `*_probes` module in a child. Raises `Hung`, or the `OSError` that it raised."""
        before, request = self._waited, (function.__module__, function.__name__, arguments)
        answer = await self._probes.call(subject, self.deadline + before, self.deadline + GRACE, request)
        self._waited = max(self._waited, before + answer.waited)  # waits at the same time don't add up
        code, result, filename = answer.reply
        if code:
            raise OSError(code, result, filename)
        return cast(T, result)

    @property
    def _due(self) -> float:
        """The deadline, put off by the time that was spent waiting for a probe child."""
        return self.deadline + min(self._waited, GRACE)

    async def folders(self, pattern: str, *names: str, physical: bool = False) -> list[Folder]:
        """Reads sysfs, where a sick driver can block. A `*` may stand in any part of `pattern` and `names`.

        `physical` leaves out software devices and virtual functions, of which there can be hundreds.
        """
        found = await self.probe(pattern, file_probes.folders, self.path(pattern), names, physical)
        return [Folder(Path(path), Path(target), files) for path, (target, files) in found.items()]

    async def require_sysfs(self) -> None:
        """Raises `Unreadable` if /sys is not mounted. Call it before saying that a device is missing."""
        if not await self.folders("/sys/*"):
            raise Unreadable(f"cannot tell which devices there are: {self.path('/sys')} is not mounted")

    async def current_driver_root(self) -> Path:
        """The root of the NVIDIA driver's files now, as we reach it. With no driver, where one would be expected."""
        from nodevet.host import driver  # which imports this module

        found = await driver.installations(self)
        return found[0].root if found else (self.driver_root or self.root).absolute()

    async def which(self, program: str, search: str = "") -> str:
        """The path of a program of this machine, or "" if there is none."""
        search = search or os.environ.get("PATH") or os.defpath
        return await self.probe(program, file_probes.find_program, program, search) or ""

    async def run(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] = {},
        subject: str = "",
        folder: Path = Path("/"),
        keep: int = commands.MAX_OUTPUT,
    ) -> commands.Completed:
        """Runs a program of this machine, whatever the root, and keeps the first `keep` bytes of its output."""
        subject = subject or repr(argv)
        return await commands.run(self.locks, subject, argv, env, self._due, str(folder), keep, self.term_grace)

    def close(self) -> None:
        self._probes.close()

    async def close_and_reap(self) -> None:
        """Closes, and gives the killed children a moment to end, so that none is left for init to reap."""
        exits = [*self._probes.exits, *self.locks.exits]
        self.close()
        if exits:
            await asyncio.wait(exits, timeout=DYING)

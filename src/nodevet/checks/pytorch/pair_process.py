"""Starts `pair_probe.py` under the site's Python, and gives it its orders."""

import asyncio
import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from nodevet.checks.pytorch import as_user
from nodevet.checks.pytorch.interpreter import Interpreter
from nodevet.checks.pytorch.pair_probe import LEAVE_WITHIN, MARK
from nodevet.host import Unreadable
from nodevet.host.workload import TERM_GRACE
from nodevet.model import one_line
from nodevet.policy.pairing_trials import PairOutcome
from nodevet.runtime.children import Child

GPU_BYTES, CPU_BYTES = 256 << 20, 1 << 20
START_WITHIN = 180.0  # seconds; many nodes may import PyTorch from one file server
MAX_PENDING = 64 * 1024  # bytes of a line
# A tree can beat the network's rate, and NVLink between nodes would make some pairs faster by design.
_ENVIRONMENT = {"NCCL_ALGO": "Ring", "NCCL_MNNVL_ENABLE": "0", "OMP_NUM_THREADS": "1"}
_NETWORK_ERROR = re.compile(r"connect|time(d )?out|remote ?(error|process)|unreachable|no route|ibv_|NET/", re.I)
_OWN_ERROR = re.compile(r"out of memory|shared memory|/dev/shm|allocate memory|ibv_reg_mr|too many open", re.I)


class ProbeEvent(Struct, frozen=True):
    """A line from the probe or from one of its ranks."""

    event: str
    trial: int = 0
    detail: str = ""
    gpus: int = 0
    port: int = 0
    speed: float = 0.0
    peak: float = 0.0


class EndResult(Struct, frozen=True, omit_defaults=True):
    """What one node saw of a trial."""

    outcome: PairOutcome
    speed: float = 0.0
    peak: float = 0.0
    detail: str = ""


class PairProcess:
    """This node's end of the all-reduces. Its methods raise `Unreadable` if the probe itself is at fault."""

    def __init__(self, interpreter: Interpreter) -> None:
        source = Path(__file__).with_name("pair_probe.py").read_text()
        env, argv = {**_ENVIRONMENT, **interpreter.env}, [interpreter.path, "-B", "-c", source]
        if interpreter.user:
            argv = [sys.executable, "-I", "-S", as_user.__file__, interpreter.user, ",".join(env), *argv]
        self._child = Child(argv, env={**os.environ, **env}, stdin=True)
        self._events: asyncio.Queue[ProbeEvent] = asyncio.Queue()
        self._pending = {self._child.stdout: b"", self._child.stderr: b""}
        self._last_error = ""
        self._trial = 0
        self._gpus = 0
        for pipe in self._pending:
            asyncio.get_running_loop().add_reader(pipe, self._read, pipe)
        self._child.status.add_done_callback(self._note_exit)

    async def count_gpus(self) -> int:
        """How many GPUs PyTorch can use for NCCL."""
        return (await self._begin("describe", 1, START_WITHIN))[0].gpus

    async def prepare(self, gpus: int, seconds: float) -> int:
        """Starts a rank for each GPU, or one on the CPUs. Returns the TCP port at which others can meet this node."""
        self._gpus = gpus
        ready = await self._begin("prepare", gpus or 1, seconds, gpus=gpus, bytes=GPU_BYTES if gpus else CPU_BYTES)
        return max(each.port for each in ready)

    async def meet(self, addresses: Sequence[str], port: int, position: int, nodes: int, seconds: float) -> EndResult:
        """Runs the all-reduce with the other nodes. `addresses` are the names of the one at position 0."""
        self._send(do="meet", addresses=addresses, port=port, position=position, nodes=nodes)
        connected, done = False, list[ProbeEvent]()
        failure = f"no result within {seconds:g}s"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(done) < (self._gpus or 1):
                    event = await self._next()
                    if event.event == "error":
                        if _OWN_ERROR.search(event.detail) or not _NETWORK_ERROR.search(event.detail):
                            raise Unreadable(one_line(event.detail))
                        failure = one_line(event.detail)
                        break
                    connected |= event.event == "connected"
                    done += [event] * (event.event == "done")
        if wrong := next((each.detail for each in done if each.detail), None):
            return EndResult(PairOutcome.WRONG, detail=one_line(wrong))
        if len(done) < (self._gpus or 1):
            return EndResult(PairOutcome.HUNG if connected else PairOutcome.UNCONNECTED, detail=failure)
        # The job's GPUs are its own, but on CPUs other work gets in the way.
        peak = 0.0 if self._gpus else min(each.peak for each in done)
        return EndResult(PairOutcome.MEASURED, min(each.speed for each in done), peak)

    async def stop_ranks(self) -> None:
        with contextlib.suppress(Unreadable):
            await self._begin("stop", 1, LEAVE_WITHIN + 1)

    async def close(self) -> None:
        """Returns once the GPUs are free."""
        try:
            if self._trial > 1:
                await self.stop_ranks()
            await self._child.terminate(TERM_GRACE)
        finally:
            self._child.close()

    async def _begin(self, do: str, answers: int, seconds: float, **facts: object) -> list[ProbeEvent]:
        self._trial += 1
        self._send(do=do, trial=self._trial, **facts)
        ready: list[ProbeEvent] = []
        try:
            async with asyncio.timeout(seconds):
                while len(ready) < answers:
                    if (event := await self._next()).event == "error":
                        raise Unreadable(one_line(event.detail))
                    ready.append(event)
        except TimeoutError:
            raise Unreadable(f"PyTorch did not start within {seconds:g}s") from None
        return ready

    async def _next(self) -> ProbeEvent:
        while (event := await self._events.get()).trial not in (0, self._trial):
            pass
        if event.event == "died":
            raise Unreadable(one_line(": ".join(filter(None, (event.detail, self._last_error)))))
        return event

    def _send(self, **order: object) -> None:
        assert self._child.stdin
        if self._child.status.done():
            self._note_exit()
        with contextlib.suppress(OSError):  # its exit will tell why
            self._child.stdin.write(msgspec.json.encode(order) + b"\n")

    def _read(self, pipe: int) -> None:
        try:
            chunk = os.read(pipe, MAX_PENDING)
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(pipe)
        *lines, rest = (self._pending[pipe] + chunk).split(b"\n")
        self._pending[pipe] = rest[-MAX_PENDING:]
        for line in filter(None, (each.decode(errors="replace").strip() for each in lines)):
            if pipe == self._child.stderr:
                self._last_error = line
            elif line.startswith(MARK):
                with contextlib.suppress(msgspec.DecodeError):
                    self._events.put_nowait(msgspec.json.decode(line.removeprefix(MARK), type=ProbeEvent))

    def _note_exit(self, *_: object) -> None:
        status = self._child.status.result()
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        self._events.put_nowait(ProbeEvent("died", detail=f"Python {how}"))

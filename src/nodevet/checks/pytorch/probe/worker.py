"""A process that works on one device, and does the steps that the coordinator sends it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

MAX_ERROR = 1500  # characters


def open_scratch_file() -> IO[bytes]:
    """A file with no name, so that not even SIGKILL leaves it behind."""
    try:
        return open(os.memfd_create("nodevet"), "r+b")
    except (AttributeError, OSError):  # conda builds Python for an old C library
        return tempfile.TemporaryFile()


class Worker:
    """The coordinator's end. The process sees the `visible` devices, of which the one at `rank` is its own."""

    def __init__(self, visible: list[dict[str, Any]], rank: int, plan: dict[str, Any]) -> None:
        self.target = visible[rank]
        self.running = True
        self._output = open_scratch_file()
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, self._output.fileno(), visible, rank, plan))
        self._process.start()
        theirs.close()

    def send(self, step: str, arguments: Sequence[object]) -> None:
        with contextlib.suppress(OSError):  # `receive` will tell
            self.connection.send((step, arguments))

    def receive(self) -> dict[str, Any] | None:
        """The answer to the step, or None for a sign of life."""
        try:
            answer: dict[str, Any] | None = self.connection.recv()
        except (EOFError, OSError):
            return {"error": self._describe_death()}
        return answer

    def kill(self) -> None:
        self.running = False
        self._process.kill()

    def join(self, deadline: float) -> None:
        self._process.join(max(deadline - time.monotonic(), 0))
        self.kill()

    def _describe_death(self) -> str:
        """ROCm aborts on a hardware error, so the reason is only in what the process printed."""
        self._process.join(5)
        status, file = self._process.exitcode or 0, self._output.fileno()
        said = os.pread(file, MAX_ERROR, max(os.fstat(file).st_size - MAX_ERROR, 0)).decode(errors="replace")
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        return f"its process {how}\n{said}".strip()


def _serve(connection: Connection, output: int, visible: list[dict[str, Any]], rank: int, plan: dict[str, Any]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(output, 1)
    os.dup2(output, 2)
    _choose_devices(visible, rank, plan["selector"])
    while True:
        step, arguments = connection.recv()
        if step == "exit":
            os._exit(0)  # PyTorch's own tidying takes seconds, and can hang
        try:
            if step == "import":
                from nodevet.checks.pytorch.probe.parts import Parts

                parts, answer = Parts(visible, rank, bool(plan["selector"]), lambda: connection.send(None)), {}
            else:
                answer = getattr(parts, step)(*arguments)
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"[:MAX_ERROR]}
        connection.send(answer)


def _choose_devices(visible: list[dict[str, Any]], rank: int, selector: str) -> None:
    """Comes before PyTorch is imported, since a runtime reads its variables only once."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write(visible[rank]["subject"])  # for `top` and for the kernel's Xid lines
    if selector:
        for variable in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            os.environ.pop(variable, None)  # each would choose again among the chosen
        os.environ[selector] = ",".join(target["name"] for target in visible)
    if visible[rank]["cpus"]:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, visible[rank]["cpus"])  # memory then comes from their NUMA node

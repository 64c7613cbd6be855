"""Copies and reads a pattern in each NUMA node's memory, and checks that it stays the same."""

import contextlib
import ctypes
import json
import mmap
import os
import re
import time
from collections import deque
from collections.abc import Callable, Mapping

from nodevet.host.loads.workers import Work, run_pinned, undisturbed

FEWEST_ROUNDS = 3
_KEPT_ROUNDS = 4096
_PATTERN_BYTES = 65521 * 8  # a prime number of words, so that a wrong address line brings other data
_INVERT = bytes(range(255, -1, -1))
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}  # the C library has no wrapper
_MPOL_BIND = 2
_LOCAL_SHARE = 0.95
_CYCLE = 10.0  # seconds with one pattern, in a burn-in

_libc = ctypes.CDLL(None)
_libc.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class _WrongData(Exception):
    """Memory does not hold what was written to it."""


class _Buffer:
    """One worker's memory: a source, and behind it a target of the same size."""

    def __init__(self, size: int) -> None:
        self._half = size // 2
        self._map = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # the kernel may have none
            self._map.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._pattern = b""

    def fill(self, pattern: bytes) -> None:
        self._pattern = pattern
        for start in range(0, self._half, len(pattern)):
            ctypes.memmove(self.address + start, pattern, min(len(pattern), self._half - start))
        self.copy()

    def invert(self) -> None:
        self.fill(self._pattern.translate(_INVERT))

    def copy(self) -> None:
        ctypes.memmove(self.address + self._half, self.address, self._half)

    def compare(self) -> None:
        if _libc.memcmp(self.address, self.address + self._half, self._half):
            self.verify()
            raise _WrongData("two copies differed, and were equal when they were read again")

    def verify(self) -> None:
        for half in (0, self._half):
            for start in range(half, half + self._half, len(self._pattern)):
                size = min(len(self._pattern), half + self._half - start)
                if _libc.memcmp(self.address + start, self._pattern, size):
                    pairs = zip(self._map[start : start + size], self._pattern, strict=False)
                    wrong = (f"a byte is {seen:#04x}, expected {due:#04x}" for seen, due in pairs if seen != due)
                    raise _WrongData(next(wrong, "a block was wrong, and right when it was read again"))


def _bind_memory(node: int) -> None:
    """Takes memory only from this node. Without that, a node that is full of page cache borrows from the next."""
    if number := _SET_MEMPOLICY.get(os.uname().machine):
        mask = (ctypes.c_ulong * (node // 64 + 2))()
        mask[node // 64] = 1 << node % 64
        # A container may forbid it, so `_is_local` looks at what came of it.
        _libc.syscall(ctypes.c_long(number), ctypes.c_long(_MPOL_BIND), mask, ctypes.c_ulong(len(mask) * 64))


def _is_local(address: int, node: int) -> bool:
    try:
        with open("/proc/self/numa_maps", errors="replace") as file:
            line = [line for line in file if int(line.split()[0], 16) <= address][-1]
    except OSError:
        return True  # the kernel knows no NUMA
    pages = {int(where): int(count) for where, count in re.findall(r" N(\d+)=(\d+)", line)}
    return pages.get(node, 0) >= _LOCAL_SHARE * sum(pages.values())


def _time_rounds(action: Callable[[], None], until: float) -> float:
    times = deque[float](maxlen=_KEPT_ROUNDS)
    while len(times) < FEWEST_ROUNDS or time.monotonic() < until:
        began = time.thread_time()
        action()
        times.append(time.thread_time() - began)
    return undisturbed(times, 0.25)  # the very fastest are those in which other workers had paused


def _exercise(buffer: _Buffer, began: float, seconds: float) -> dict[str, float]:
    """The seconds that each kind of round takes. The clock keeps all workers at the same kind."""
    cycles = max(round(seconds / _CYCLE), 1)
    for cycle in range(cycles):
        if cycle:
            buffer.fill(os.urandom(_PATTERN_BYTES))
        times = {
            "memory_copy": _time_rounds(buffer.copy, began + seconds * (cycle + 0.5) / cycles),
            "memory_read": _time_rounds(buffer.compare, began + seconds * (cycle + 1) / cycles),
        }
        buffer.verify()
        buffer.invert()  # so that each bit has held both values
        buffer.verify()
    return times


def main(workers: str, seconds: str) -> None:
    """`workers` lists each one's CPU, its NUMA node and its bytes."""
    plans = {cpu: (node, size) for cpu, node, size in json.loads(workers)}

    def prepare(cpu: int) -> Work:
        node, size = plans[cpu]
        _bind_memory(node)
        buffer = _Buffer(size)
        buffer.fill(os.urandom(_PATTERN_BYTES))
        is_local = _is_local(buffer.address, node)

        def work(began: float) -> Mapping[str, object]:
            try:
                times = _exercise(buffer, began, float(seconds))
            except _WrongData as wrong:
                return {"wrong": str(wrong)}
            if not is_local:
                return {"remark": "some of its memory came from another NUMA node"}
            return {"speeds": {name: size / each / 1e9 for name, each in times.items() if each}}

        return work

    run_pinned(list(plans), prepare)

"""Gives each core work whose answers are known, and times it by the CPU time that it takes."""

import hashlib
import json
import math
import struct
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nodevet.host.loads.workers import Work, run_pinned, undisturbed

FEWEST_ROUNDS = 8
_KEPT_ROUNDS = 4096  # the last ones, so that a burn-in tells the speed of a hot core


class _Task(NamedTuple):
    name: str
    unit: str  # of the processor; the name of the measurement that its time goes into
    compute: Callable[[bytes], object]
    answer: str


def _make_text() -> bytes:
    """64 KiB that fit in a core's own cache, with few enough letters to be compressed."""
    noise = b"".join(hashlib.sha512(b"%d" % number).digest() for number in range(1024))
    return noise.translate(bytes(range(0, 256, 17)) * 16)


def _hash(text: bytes) -> str:
    return hashlib.sha256(text + hashlib.sha512(text).digest()).hexdigest()[:16]


def _compress(text: bytes) -> object:
    try:  # the compressed bytes differ between libraries, so only what comes back is known
        return zlib.crc32(zlib.decompress(zlib.compress(text[:16384], 6)))
    except zlib.error as error:
        return error


def _raise_to_power(text: bytes) -> int:
    return pow(int.from_bytes(text[:64]), 2**127 - 1, 2**521 - 1) % (2**61 - 1)


def _iterate_floats(text: bytes) -> str:
    """IEEE 754 fixes each of these results to the last bit. All are kept, since a sum would round an error away."""
    x, results = 0.3, []
    for _ in range(5000):
        x = 3.9 * x * (1.0 - x)  # a chaotic map, in which one wrong bit grows
        root = math.sqrt(x)
        results += [root, root / (1.0 + x)]
    return hashlib.sha256(struct.pack(f"<{len(results)}d", *results)).hexdigest()[:16]


_TASKS = (
    _Task("hashing", "integer", _hash, "01c24fb336717277"),
    _Task("compression", "integer", _compress, "2466003524"),
    _Task("integer arithmetic", "integer", _raise_to_power, "1495822323505975620"),
    _Task("floating-point arithmetic", "floating_point", _iterate_floats, "1ee9239baa613cfb"),
)


def _run_rounds(text: bytes, until: float) -> Mapping[str, object]:
    times = {task: deque[float](maxlen=_KEPT_ROUNDS) for task in _TASKS}
    rounds = 0
    while rounds < FEWEST_ROUNDS or time.monotonic() < until:
        rounds += 1
        for task in _TASKS:
            began = time.thread_time()
            answer = str(task.compute(text))
            times[task].append(time.thread_time() - began)
            if answer != task.answer:
                return {"wrong": f"{task.name} gave {answer}, expected {task.answer}"}
    seconds = dict.fromkeys((task.unit for task in _TASKS), 0.0)
    for task in _TASKS:
        seconds[task.unit] += undisturbed(times[task], 0.02)
    # Some sandboxes count CPU time in ticks, which are longer than a round.
    return {"speeds": {unit: 1 / each for unit, each in seconds.items() if each}}


def main(waves: str, seconds: str) -> None:
    """Loads each wave, which is a list of CPUs, for `seconds`."""

    def prepare(cpu: int) -> Work:
        text = _make_text()  # on this core, so that no other core's error is held against it
        return lambda began: _run_rounds(text, began + float(seconds))

    for cpus in json.loads(waves):
        run_pinned(cpus, prepare)

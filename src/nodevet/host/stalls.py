"""Notices that this process did not get to run: it was stopped, swapped out or starved."""

import asyncio
from typing import Self


class StallMeter:
    """Adds up how late a timer fires while the block runs. A block shorter than `step` costs no wake-up."""

    def __init__(self, step: float) -> None:
        self.elapsed = 0.0
        self.stalled = 0.0
        self._step = step
        self._loop = asyncio.get_running_loop()

    def __enter__(self) -> Self:
        self._began = self._loop.time()
        self._timer = self._loop.call_later(self._step, self._tick)
        return self

    def _tick(self) -> None:
        self._count_delay()
        self._timer = self._loop.call_later(self._step, self._tick)

    def _count_delay(self) -> None:
        if (late := self._loop.time() - self._timer.when()) > self._step / 2:  # less is an ordinary busy moment
            self.stalled += late

    def __exit__(self, *_: object) -> None:
        self._count_delay()
        self._timer.cancel()
        self.elapsed = self._loop.time() - self._began

"""Reads the GPUs' temperatures and clocks while the test loads them."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from typing import NamedTuple

from nodevet.host import Host, Hung, Unreadable, amdgpu
from nodevet.host.nvml.readings import GpuReading, NvmlPoll
from nodevet.host.nvml.session import NvmlSession
from nodevet.model import Measurement, Subject

POLL_TIMEOUT = 10.0
KEPT_SAMPLES = 600  # for each GPU; only the end of a burn-in counts


class _SensorSample(NamedTuple):
    time: float
    temperature: int | None
    clock: int | None


class GpuSensors:
    """Has an NVML child of its own, which lasts only as long as the test."""

    def __init__(self, host: Host, amd: bool) -> None:
        self._host = host
        self._amd = amd
        self._session = NvmlSession()
        self._samples: dict[str, deque[_SensorSample]] = defaultdict(lambda: deque(maxlen=KEPT_SAMPLES))

    async def poll_nvml(self) -> NvmlPoll:
        return NvmlPoll() if self._amd else await self._session.poll(self._host.within(POLL_TIMEOUT), expected=True)

    async def record(self, every: float) -> None:
        """Takes samples until it is cancelled."""
        while True:
            with contextlib.suppress(Hung, Unreadable, OSError):  # the numbers are only for display
                gpus: list[GpuReading | amdgpu.AmdCard] = [*(await self.poll_nvml()).gpus]
                gpus += await amdgpu.cards(self._host.within(POLL_TIMEOUT)) if self._amd else []
                for gpu in gpus:
                    sample = _SensorSample(time.monotonic(), gpu.temperature, gpu.sm_clock)
                    self._samples[Subject.gpu(gpu.address)].append(sample)
            await asyncio.sleep(every)

    def summarize(self, address: str, start: float, end: float) -> list[Measurement]:
        """The highest temperature and the lowest clock in the last third of a period."""
        samples = [each for each in self._samples[Subject.gpu(address)] if start <= each.time <= end]
        samples = samples[2 * len(samples) // 3 :]
        temperature = max((each.temperature for each in samples if each.temperature), default=0)
        clock = min((each.clock for each in samples if each.clock), default=0)
        found = [Measurement("gemm_temperature", temperature, "C"), Measurement("gemm_clock", clock, "MHz")]
        return [each for each in found if each.value]

    async def aclose(self) -> None:
        await self._session.close()

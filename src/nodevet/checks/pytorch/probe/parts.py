"""The parts of the test, as a worker does them. Each returns its `values`, or what was `wrong`."""

from __future__ import annotations

import datetime
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from nodevet.checks.pytorch.probe.devices import MIB, CpuDevice, GpuDevice

Answer = dict[str, Any]
FEWEST_SAMPLES = 5
PEER_SECONDS = 0.01
REDUCTIONS = 15
DEPTH = 256  # sums of this many products of -1, 0 and 1 are exact even in bf16
LONGEST_TAIL = 60.0  # seconds at the end of the GEMM that give its rate
_ODD = -0x61C8864680B583EB  # its multiples use all 64 bits


class Parts:
    def __init__(self, visible: list[dict[str, Any]], rank: int, on_gpus: bool, beat: Callable[[], None]) -> None:
        self._visible = visible
        self._rank = rank
        self._kind = GpuDevice if on_gpus else CpuDevice
        self._beat = beat  # tells the coordinator that a long step goes on
        self._kind.configure()

    @functools.cached_property
    def _device(self) -> CpuDevice:
        return self._activate(self._rank)

    def _activate(self, index: int) -> CpuDevice:
        device = self._kind(index, self._visible[index])
        device.activate()
        return device

    def open(self) -> Answer:
        torch.zeros(1, device=self._device.where)  # a GPU that is taken, or that this build has no code for, fails here
        self._device.synchronize()
        return {"facts": {"torch": str(torch.__version__), **self._device.facts}}

    def host_copy(self, seconds: float) -> Answer:
        device, size = self._device, self._device.copy_bytes
        sent, received = (torch.zeros(size // 8, dtype=torch.int64, pin_memory=device.pinned) for _ in range(2))
        sent.copy_(_pattern(size, "cpu"))
        there = torch.zeros_like(sent, device=device.where)
        inward = _time(lambda: there.copy_(sent, non_blocking=True), seconds, device)
        outward = _time(lambda: received.copy_(there, non_blocking=True), seconds, device)
        if count := _count_differences(sent, received):
            return {"wrong": f"a copy from the host and back changed {count} of {sent.numel()} words"}
        return {"values": {"host_to_device": size / inward / 1e9, "device_to_host": size / outward / 1e9}, **_mib(size)}

    def memory(self, seconds: float) -> Answer:
        device, size = self._device, self._device.memory_bytes
        source = _pattern(size, device.where)
        copy = torch.zeros_like(source)
        took = _time(lambda: torch.bitwise_not(source, out=copy), seconds, device)  # a kernel, and not the copy engine
        if count := _count_differences(copy.bitwise_not_(), _pattern(size, device.where)):
            return {"wrong": f"its memory changed {count} of {copy.numel()} words"}
        return {"values": {"memory_bandwidth": 2 * size / took / 1e9}, **_mib(size)}

    def known_answer(self) -> Answer:
        device, tiles = self._device, max(self._device.gemm_size // 2 // DEPTH, 1)
        index = torch.arange(DEPTH * DEPTH).view(DEPTH, DEPTH)
        left, right = ((index * index * factor + index) % 65521 % 3 - 1 for factor in (7, 11))
        expected = (left @ right).to(device.where)  # by the host, in integers
        for kind in device.exact_types:
            # Tiles of one small product keep every compute unit busy.
            tall, wide = left.to(device.where, kind).repeat(tiles, 1), right.to(device.where, kind).repeat(1, tiles)
            product = torch.matmul(tall, wide).view(tiles, DEPTH, tiles, DEPTH)
            if count := _count_differences(product, expected.to(kind)[None, :, None, :]):
                return {"wrong": f"a {_name(kind)} product had {count} of {product.numel()} values wrong"}
        return {}

    def gemm(self, seconds: float) -> Answer:
        """Multiplies random matrices, since zeros draw less power. Every product must have the bits of the first."""
        device, size = self._device, self._device.gemm_size
        generator = torch.Generator(device.where).manual_seed(1)
        left, right = torch.randn(2, size, size, generator=generator, device=device.where, dtype=device.gemm_type)
        first = torch.matmul(left, right).view(torch.int64)
        products = [torch.empty_like(left) for _ in range(device.batch)]
        began = beaten = now = time.monotonic()
        tail, repeats = began + seconds - min(seconds / 3, LONGEST_TAIL), 0
        samples: list[float] = []
        while now < began + seconds or len(samples) < FEWEST_SAMPLES:
            device.synchronize()
            start = time.perf_counter()
            for product in products:
                torch.matmul(left, right, out=product)
            device.synchronize()
            took, now = (time.perf_counter() - start) / len(products), time.monotonic()
            for product in products:
                repeats += 1
                if not torch.equal(product.view(torch.int64), first):
                    return {"wrong": f"repeat {repeats} of one {_name(device.gemm_type)} product gave other bits"}
            if now >= tail:
                samples.append(took)
            if now - beaten > 0.5:
                self._beat()
                beaten = now
        words = first.view(torch.int32).flatten().long()
        # The weights are odd, so a change in any one word changes the sum.
        digest = int((words * (_pattern(words.numel() * 8, device.where) | 1)).sum())
        return {
            "values": {"gemm": 2 * size**3 / statistics.median(samples) / 1e12},
            "setup": f"{_name(device.gemm_type)} {size}",
            "digest": f"{digest % 2**64:016x}",
            "period": [began, now],
        }

    def peer_copy(self, source: int, destination: int) -> Answer:
        receiver, sender = self._activate(destination), self._activate(source)
        size = sender.copy_bytes
        sent = _pattern(size, sender.where, source)
        received = torch.zeros_like(sent, device=receiver.where)
        took = _time(lambda: received.copy_(sent, non_blocking=True), PEER_SECONDS, sender, receiver)
        if count := _count_differences(received, _pattern(size, receiver.where, source)):
            return {"wrong": f"changed {count} of {sent.numel()} words"}
        return {"values": {"peer_copy": size / took / 1e9}, "staged": not sender.reaches(receiver), **_mib(size)}

    def all_reduce(self, store: str, hang_after: float) -> Answer:
        from torch import distributed

        device, ranks, size = self._device, len(self._visible), self._device.reduce_bytes
        timeout = datetime.timedelta(seconds=5 * hang_after)  # the coordinator gives up first
        meeting = distributed.FileStore(store, ranks)
        distributed.init_process_group(
            device.backend, store=meeting, rank=self._rank, world_size=ranks, timeout=timeout
        )
        base = (torch.arange(size // 4, device=device.where) % 4093).float()  # whole numbers add exactly in any order
        token, samples, wrong = torch.zeros(1, device=device.where), [], 0
        for turn in range(REDUCTIONS):
            values = base + (self._rank + turn)
            distributed.all_reduce(token)  # so that all ranks start together
            device.synchronize()
            start = time.perf_counter()
            distributed.all_reduce(values)
            device.synchronize()
            samples.append(time.perf_counter() - start)
            wrong += _count_differences(values, (base + turn) * ranks + ranks * (ranks - 1) // 2)
            self._beat()
        if wrong:
            return {"wrong": f"an all-reduce gave {wrong} of {REDUCTIONS * base.numel()} values wrong"}
        bus_bytes = size * 2 * (ranks - 1) / ranks  # what each link carries, as nccl-tests counts it
        return {"values": {"all_reduce": bus_bytes / statistics.median(samples[1:]) / 1e9}, **_mib(size)}


def _time(operation: Callable[[], object], seconds: float, *devices: CpuDevice) -> float:
    """The median seconds of one operation. The first sample only warms up."""
    samples: list[float] = []
    end, batch = time.monotonic() + seconds, devices[0].batch
    while len(samples) <= FEWEST_SAMPLES or time.monotonic() < end:
        start = time.perf_counter()
        for _ in range(batch):
            operation()
        for device in devices:
            device.synchronize()
        samples.append((time.perf_counter() - start) / batch)
    return statistics.median(samples[1:])


def _pattern(size: int, where: object, salt: int = 0) -> Any:
    """`size` bytes that are the same on every device, and in which no two words are equal."""
    return torch.arange(salt + 1, salt + 1 + size // 8, dtype=torch.int64, device=where).mul_(_ODD)


def _count_differences(seen: Any, expected: Any) -> int:
    return int(torch.count_nonzero(seen != expected))


def _name(kind: object) -> str:
    return str(kind).removeprefix("torch.")


def _mib(size: int) -> Answer:
    return {"setup": f"{size // MIB} MiB"}

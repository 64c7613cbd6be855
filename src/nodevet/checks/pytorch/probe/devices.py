"""All that differs between a CPU and a GPU."""

from __future__ import annotations

import os
from typing import Any

import torch

MIB = 1 << 20


class CpuDevice:
    """A CPU in the place of a GPU. Its work is small, so that the scheduler seldom interrupts a sample."""

    backend = "gloo"
    pinned = False
    batch = 1  # operations in one timed sample
    copy_bytes = memory_bytes = reduce_bytes = MIB
    gemm_size = 256

    def __init__(self, index: int, target: dict[str, Any]) -> None:
        self.where = torch.device("cpu")
        self.gemm_type = torch.float32  # most CPUs only emulate bf16
        self.exact_types = [torch.float32, torch.bfloat16, torch.float64]
        self.facts: dict[str, str] = {}
        self._cpus = target["cpus"]

    @staticmethod
    def configure() -> None:
        """Sets what holds for the whole process."""
        torch.set_num_threads(1)

    def reaches(self, other: CpuDevice) -> bool:
        """Whether a copy to the other device goes there directly, and not by way of the host's memory."""
        return True

    def activate(self) -> None:
        os.sched_setaffinity(0, self._cpus)

    def synchronize(self) -> None:
        """Waits for the work that was started. A CPU has done it already."""


class GpuDevice(CpuDevice):
    """A GPU of NVIDIA's or AMD's. PyTorch calls both `cuda`, and both their collective libraries `nccl`."""

    backend = "nccl"
    pinned = True
    batch = 8
    copy_bytes = 64 * MIB

    def __init__(self, index: int, target: dict[str, Any]) -> None:
        self.where = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        uuid = str(getattr(properties, "uuid", ""))  # older releases don't tell it
        if uuid and target["uuid"] and not _is_same_uuid(uuid, target["uuid"]):
            raise LookupError(f"asked for {target['uuid']}, but PyTorch opened {uuid}")
        # The parts need up to five times `memory_bytes`, which is well above the size of its caches.
        gibibytes = properties.total_memory / 2**30
        self.gemm_size = 8192 if gibibytes >= 12 else 4096 if gibibytes >= 3 else 2048
        self.memory_bytes = 16 * self.gemm_size**2
        self.reduce_bytes = self.memory_bytes // 4  # the ranks are of one model, so they agree on it
        has_bf16 = bool(torch.version.hip) or properties.major >= 8
        self.gemm_type = torch.bfloat16 if has_bf16 else torch.float16 if properties.major == 7 else torch.float32
        self.exact_types = [torch.float32, torch.float16, torch.float64, *([torch.bfloat16] if has_bf16 else [])]
        self.facts = {"uuid": uuid, "units": str(properties.multi_processor_count)}

    @staticmethod
    def configure() -> None:
        CpuDevice.configure()
        if torch.version.hip:  # it imports PyTorch's compiler, which takes seconds
            torch.use_deterministic_algorithms(True)  # or rocBLAS may add with atomics, in any order

    def reaches(self, other: CpuDevice) -> bool:
        return bool(torch.cuda.can_device_access_peer(self.where, other.where))

    def activate(self) -> None:
        torch.cuda.set_device(self.where)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)


def _is_same_uuid(told: str, expected: str) -> bool:
    """PyTorch prints 16 bytes in hex. On ROCm those bytes are themselves the text of 16 hex digits."""
    told, expected = (text.lower().removeprefix("gpu-").replace("-", "") for text in (told, expected))
    return told in (expected, expected.encode().hex())

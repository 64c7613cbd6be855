"""Changes PyTorch from outside nodevet. Python loads this file at its start, if its folder is on PYTHONPATH.

FAULTS is JSON that gives a subject its fault. With FAKE_GPUS, which is `cuda` or `rocm`, `torch.cuda` is a stand-in on
top of the CPU. With START_JOB, the first worker renames one file to another, which makes the GPUs look busy.
"""

import contextlib
import json
import os
import runpy
import sys
import types
import uuid

FAULTS = json.loads(os.environ.get("FAULTS", "{}"))
PLATFORM = os.environ.get("FAKE_GPUS")


def fault():
    with open("/proc/self/comm") as name:  # a worker is named after its subject
        return FAULTS.get(name.read().strip())


def wrap(owner, name, wrapper):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: wrapper(real, *args, **options))


def flip_a_bit(tensor):
    tensor.view(torch.uint8).flatten()[0] ^= 1


def matmul(real, left, right, **options):
    product, mine = real(left, right, **options), fault()
    random = bool(left[0, 0] % 1)
    for _ in range(20 if mine == "slow" else 0):
        real(left, right, **options)
    if mine == ("other bits" if random else "wrong sum") or (mine == "glitch" and options):
        flip_a_bit(product)
    if mine == "ecc":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nCUDA kernel errors might be reported late")
    if mine == "abort":
        print(f"HW Exception by GPU node-2 ({visible()}) reason :GPU Hang", file=sys.stderr, flush=True)
        os.abort()
    return product


def bitwise_not(real, source, out):
    real(source, out=out)
    if fault() == "bad memory":
        flip_a_bit(out)


def copy(real, destination, source, **options):
    real(destination, source, **options)
    if options and fault() == "bad uplink" and getattr(source, "is_pinned_here", False):
        flip_a_bit(destination)
    if fault() == "bad links":  # of the one process that makes all copies between devices
        caller = sys._getframe(3).f_back.f_locals
        ends = caller["source"], caller["destination"]
        for _ in range(20 if 1 in ends else 0):
            real(destination, source, **options)
        if ends[0] == 3:
            flip_a_bit(destination)
    return destination


def all_reduce(real, values):
    real(values)
    if fault() == "wrong reduction" and len(values) > 1:
        values[5] += 1


def visible():
    chosen, other = ("ROCR", "CUDA") if PLATFORM == "rocm" else ("CUDA", "HIP")
    assert f"{other}_VISIBLE_DEVICES" not in os.environ
    return os.environ[f"{chosen}_VISIBLE_DEVICES"].split(",")


def get_device_properties(index):
    name = visible()[index].removeprefix("GPU-")
    told = uuid.uuid4() if fault() == "another gpu" else uuid.UUID(name.encode().hex() if PLATFORM == "rocm" else name)
    return types.SimpleNamespace(uuid=told, major=9, total_memory=80 << 30, multi_processor_count=132)


def set_device(device):
    if fault() == "exclusive":
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    with contextlib.suppress(KeyError, OSError):
        os.rename(*json.loads(os.environ["START_JOB"]))
    # A GPU's sizes would take a CPU hours.
    caller = sys._getframe(1).f_locals["self"]
    caller.copy_bytes = caller.memory_bytes = caller.reduce_bytes = 1 << 20
    caller.gemm_size = 64


def zeros(real, *args, pin_memory=False, **options):
    if pin_memory and fault() == "no memory":
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 64.00 MiB")
    tensor = real(*args, **options)
    tensor.is_pinned_here = pin_memory
    return tensor


def init_process_group(real, backend, **options):
    assert backend == "nccl" and len(visible()) == options["world_size"]
    real("gloo", **options)


def fake_gpus():
    from nodevet.checks.pytorch.probe import devices

    # Only nodevet's own view of `torch.device` changes, as PyTorch needs the real class.
    devices.torch = types.SimpleNamespace(**{**vars(torch), "device": lambda kind, index: torch.device("cpu")})
    devices.torch.use_deterministic_algorithms = lambda on: None  # the real one takes seconds to import the compiler
    torch.version.hip = "6.4" if PLATFORM == "rocm" else None
    torch.cuda.get_device_properties, torch.cuda.set_device = get_device_properties, set_device
    torch.cuda.synchronize = lambda device: None
    torch.cuda.can_device_access_peer = lambda device, peer: True
    wrap(torch, "zeros", zeros)
    wrap(torch.distributed, "init_process_group", init_process_group)


if any("nodevet-step" in word for word in sys.argv):  # the test itself
    import torch  # once, and not once for each worker

    wrap(torch, "matmul", matmul)
    wrap(torch, "bitwise_not", bitwise_not)
    wrap(torch.Tensor, "copy_", copy)
    wrap(torch.distributed, "all_reduce", all_reduce)
    if PLATFORM:
        os.register_at_fork(after_in_child=fake_gpus)
elif PLATFORM:  # the search for an interpreter, which reads torch/version.py
    wrap(runpy, "run_path", lambda real, file: {**real(file), "hip" if PLATFORM == "rocm" else "cuda": "1.0"})

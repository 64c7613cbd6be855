"""CPU and memory of the whole `nodevet blame --log` process, start-up included, on large outputs of several shapes.

Each output has one line with an ECC error near its end, whose node must be named, unless all ranks print that error.
"""

import json
import os
import random
import subprocess
import sys

from harness import ENV, Figure

MB = 1_000_000
TARGET = 50  # MB a CPU-second
RANKS = 4096
CAUSE = "77: [rank619]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
NCCL = [
    "Channel {channel:02}/0 : {rank}[{gpu}] -> {peer}[{gpu}] [send] via NET/IB/{gpu}/GDRDMA",
    "Channel {channel:02}/0 : {rank}[{gpu}] -> {peer}[{gpu}] via P2P/CUMEM",
    "Trees [0] {peer}/-1/-1->{rank}->{peer} [1] -1/-1/-1->{rank}->{peer}",
]
NCCL_INIT = "comm 0x{address:x} rank {rank} nranks 4096 cudaDev {gpu} busId 1b000 commId 0x{address:x} - Init COMPLETE"
VICTIM = """\
[E311 02:14:{second:02}.{address} ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective \
operation timeout: WorkNCCL(SeqNum=40772, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 6000{second} milliseconds
 Traceback (most recent call last):
   File "/proj/llm/train.py", line 212, in step
     loss.backward()
 torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error, NCCL version 2.21.5
 ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.
 socketProgress: Connection closed by remote peer gpu{node:04}.example<{peer}>
 frame #1: c10d::ProcessGroupNCCL::ncclCommWatchdog() + 0x10c (0x{address:x} in /opt/torch/lib/libtorch_cuda.so)"""

ECC = """\
[E311 02:14:{second:02}.{address} ProcessGroupNCCL.cpp:1515] [PG 0 (default_pg) Rank {rank}] Process group watchdog \
thread terminated with exception: CUDA error: uncorrectable ECC error encountered
 RuntimeError: CUDA error: uncorrectable ECC error encountered"""
REPORT = """\
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
Root Cause (first observed failure):
[0]:
  time      : 2026-03-11_02:14:{second:02}
  host      : gpu{node:04}.example
  rank      : {rank} (local_rank: {gpu})
  exitcode  : -6 (pid: {peer})
  error_file: <N/A>
  traceback : Signal 6 (SIGABRT) received by PID {peer}
============================================================"""


def values(number):
    rank = number % RANKS
    chance = {"peer": random.randrange(RANKS), "address": random.getrandbits(44), "second": random.randrange(60)}
    return {"rank": rank, "node": rank // 8, "gpu": rank % 8, "channel": number % 32, **chance}


def training(number):
    return (
        f"{number % 512:3}: [default{number % 8}]:2026-03-09 10:{number % 60:02}:07 INFO step {number} | "
        f"loss {random.random() * 4:.4f} | grad norm {random.random():.3f} | {random.randrange(9000)} tokens/s\n"
    )


def nccl_info(number):
    """Each rank prints a hundred lines for a communicator."""
    message = random.choice(NCCL) if number % 101 else NCCL_INIT
    return ("{node:3}: gpu{node:04}:{peer}:{peer} [{gpu}] NCCL INFO " + message + "\n").format_map(values(number))


def progress_bars(number):
    done = number % 1000
    bar = f"\r\x1b[32mEpoch 3\x1b[0m: {done // 10:3}%|{'█' * (done // 100):10}| {done}/1000 [11:02<15:53, 1.24it/s]"
    return bar + "\n" * (done == 999)


def victims(number):
    fields = values(number)
    return "".join(
        f"{fields['node']:3}: [rank{fields['rank']}]:{line}\n" for line in VICTIM.format_map(fields).split("\n")
    )


def ecc_of_all_ranks(number):
    fields = values(number)
    return "".join(
        f"{fields['node']:3}: [rank{fields['rank']}]:{line}\n" for line in ECC.format_map(fields).split("\n")
    )


def ecc_of_one_node(number):
    return ecc_of_all_ranks(77 * 8 + number % 8)


def torchrun_reports(number):
    fields = values(number)
    return "".join(f"{fields['node']:3}: {line}\n" for line in REPORT.format_map(fields).split("\n"))


def write(path, shape, size):
    """Repeats 5 MB of distinct lines. A child starts with our peak memory as its own, so no more are kept."""
    random.seed(0)
    chunk, number = bytearray(), 0
    while len(chunk) < min(size, 5 * MB):
        chunk += shape(number).encode()
        number += 1
    with path.open("wb") as log:
        # A harmless warning, as real outputs have.
        log.write(b"gpu0003:1:2 [0] net_ib.cc:93 NCCL WARN NET/IB : Got async event : port error\n")
        while log.tell() < size:
            log.write(chunk)
        log.write(f"\n{CAUSE}".encode())
        for node in range(RANKS // 8 if size else 78):
            log.write(f"srun: error: gpu{node:04}: task {node}: Exited with exit code 1\n".encode())


def blame(installation, shape, size):
    """CPU-seconds, and peak memory in MiB."""
    path = installation.folder / "job.out"
    try:
        write(path, shape, size)
        command = [installation.nodevet, "blame", "--json", "--log", path]
        with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE) as child:
            answer = json.loads(child.stdout.read())
            usage = os.wait4(child.pid, 0)[2]
    finally:
        path.unlink(missing_ok=True)
    expected = ("shared", []) if shape is ecc_of_all_ranks else ("node", ["gpu0077"])
    if (answer["culprit"], answer["nodes"]) != expected:
        sys.exit(f"wrong answer: {answer}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure(installation):
    yield Figure("start-up: a short output", blame(installation, training, 0)[0], "CPU-s")
    memory = {}
    others = [nccl_info, progress_bars, victims, ecc_of_all_ranks, ecc_of_one_node, torchrun_reports]
    for shape, size in [(training, 1000), (training, 100), *((shape, 200) for shape in others)]:
        cpu, memory[shape, size] = blame(installation, shape, size * MB)
        yield Figure(f"{shape.__name__.replace('_', ' ')}, {size:,} MB", cpu, "CPU-s", at_most=size / TARGET)
        yield Figure("  MB per CPU-second", size / cpu)
        yield Figure("  peak memory", memory[shape, size], "MiB")
    yield Figure("ten times the output: memory", memory[training, 1000] / memory[training, 100], "times", at_most=1.1)

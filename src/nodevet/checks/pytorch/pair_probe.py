"""Runs all-reduces between nodes, under the site's Python (3.9 or later). It imports nothing of nodevet's.

It imports PyTorch once, which takes seconds, and forks new ranks for each trial. It never touches a GPU itself, so a
fork is safe. Orders come as lines of JSON, and each process answers with short lines. nodevet keeps the deadlines.
"""

import contextlib
import datetime
import importlib
import json
import os
import signal
import socket
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

MARK = "nodevet-pair "
MIN_TIMED, MAX_TIMED = 3, 50  # all-reduces
MEASURE_FOR, GIVE_UP_AFTER = 0.5, 4.0  # seconds
LEAVE_WITHIN = 10.0  # seconds for killed ranks to let go of their GPUs
NEVER = datetime.timedelta(hours=2)


class Ranks:
    """The processes of one trial on this node."""

    def __init__(self) -> None:
        self.trial = 0
        self._pipes: dict[int, int] = {}  # by process id

    def say(self, event: str, **facts: object) -> None:
        os.write(1, f"\n{MARK}{json.dumps({'event': event, 'trial': self.trial, **facts})}\n".encode())

    def fork(self, work: "Callable[[int], object]") -> None:
        """`work` gets a pipe, on which it may wait for one line."""
        theirs, ours = os.pipe()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if pid := os.fork():
            os.close(theirs)
            self._pipes[pid] = ours
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            return
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
            try:
                work(theirs)
            except Exception as error:
                self.say("error", detail=f"{type(error).__name__}: {error}"[:600])
            while True:  # the other node may still need our connections
                signal.pause()
        finally:
            os._exit(1)

    def tell(self, line: str) -> None:
        for pipe in list(self._pipes.values()):
            with contextlib.suppress(OSError):
                os.write(pipe, line.encode())

    def stop(self) -> None:
        pipes, self._pipes = self._pipes, {}
        for pid, pipe in pipes.items():
            os.close(pipe)
            os.kill(pid, signal.SIGKILL)
        deadline = time.monotonic() + LEAVE_WITHIN
        for pid in pipes:
            while not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < deadline:
                time.sleep(0.01)

    def report_deaths(self, *_: object) -> None:
        for pid in self._pipes:
            if ended := os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                how = "exited with status" if ended.si_code == os.CLD_EXITED else "was ended by signal"
                self.say("died", detail=f"a rank {how} {ended.si_status}")


def describe(torch: Any, ranks: Ranks, _: int) -> None:
    if not torch.distributed.is_available():
        raise RuntimeError("this PyTorch was built without torch.distributed")
    ranks.say("ready", gpus=torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0)


def run_rank(torch: Any, ranks: Ranks, order: "dict[str, Any]", local: int, pipe: int) -> None:
    """Does first all that needs no other node, since an error there says nothing of the network."""
    dist, on_gpu, each = torch.distributed, bool(order["gpus"]), order["gpus"] or 1
    torch.set_num_threads(1)
    device = torch.device("cuda", local) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    # Small whole numbers, whose sums are exact in any order.
    pattern = (torch.arange(order["bytes"] // 4, dtype=torch.int32, device=device) % 127).float()
    hosted = None if local else dist.TCPStore("localhost", 0, None, True, NEVER, wait_for_workers=False)
    ranks.say("ready", port=hosted.port if hosted else 0)

    meeting = json.loads(os.fdopen(pipe).readline())
    rank, world = meeting["position"] * each + local, meeting["nodes"] * each
    store = dist.TCPStore(choose_address(meeting["addresses"]), meeting["port"], None, False, NEVER) if rank else hosted
    dist.init_process_group("nccl" if on_gpu else "gloo", store=store, rank=rank, world_size=world, timeout=NEVER)
    line_up(torch, device, True)
    ranks.say("connected")
    times, wrong = measure(torch, pattern, rank, world)
    gigabytes = order["bytes"] * 2 * (world - 1) / world / 1e9  # that cross each link of a ring
    ranks.say("done", speed=gigabytes / statistics.median(times), peak=gigabytes / min(times), detail=wrong)


def choose_address(names: "list[str]") -> str:
    for name in names:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(name, None)
            return name
    raise LookupError(f"{names[0]} is not a known host name")


def line_up(torch: Any, device: Any, go_on: bool) -> bool:
    """Returns on all ranks at once, with the first rank's `go_on`."""
    flag = torch.tensor([int(go_on)], device=device)
    torch.distributed.broadcast(flag, 0)
    torch.distributed.barrier(**({"device_ids": [device.index]} if device.type == "cuda" else {}))
    return bool(flag.item())


def measure(torch: Any, pattern: Any, rank: int, world: int) -> "tuple[list[float], str]":
    """The seconds of each all-reduce but the first, and a description of the first wrong value."""
    times: list[float] = []
    wrong, go_on = "", True
    while True:
        turn = len(times)
        values = pattern + (rank + turn) % 7
        if not line_up(torch, pattern.device, go_on):
            return times[1:], wrong
        began = time.perf_counter()
        torch.distributed.all_reduce(values)
        if values.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
        expected = pattern * world + sum((other + turn) % 7 for other in range(world))
        if not (wrong or torch.equal(values, expected)):
            at = int((values != expected).nonzero()[0])
            wrong = f"value {at} of the sum is {float(values[at]):.9g}, expected {float(expected[at]):.9g}"
        limit = MEASURE_FOR if turn >= MIN_TIMED else GIVE_UP_AFTER
        go_on = not turn or (turn < MAX_TIMED and sum(times[1:]) < limit)


def main() -> None:
    ranks = Ranks()
    try:
        torch = importlib.import_module("torch")
        importlib.import_module("torch.distributed")
    except Exception as error:
        ranks.say("error", detail=f"cannot import torch: {error}"[:600])
        return
    signal.signal(signal.SIGCHLD, ranks.report_deaths)
    for line in sys.stdin:
        order = json.loads(line)
        if order["do"] == "meet":
            ranks.tell(line)
            continue
        ranks.stop()
        ranks.trial = order["trial"]
        if order["do"] == "describe":
            ranks.fork(partial(describe, torch, ranks))
        elif order["do"] == "prepare":
            for local in range(order["gpus"] or 1):
                ranks.fork(partial(run_rank, torch, ranks, order, local))
        else:
            ranks.say("ready")
    ranks.stop()


if __name__ == "__main__":
    main()

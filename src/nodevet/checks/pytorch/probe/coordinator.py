"""Takes the workers through the parts of the test, and prints one line of JSON for each step of each device."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import resource
import time
from multiprocessing.connection import wait
from typing import Any

from nodevet.checks.pytorch.probe.worker import Worker, open_scratch_file

MARK = "nodevet-step "  # a wrapper or a library may print lines of its own
# These steps load PyTorch, its BLAS library and its collectives, which may come from a cold network file system.
LOADING_STEPS = ("import", "known_answer", "all_reduce")
LOADING_PATIENCE = 3  # times `hang_after`, until the first sign of life
AFTER_ERROR = 5.0  # seconds that the other ranks get once one has left a collective


def main(plan: dict[str, Any]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # We inherit the agent's protection, but if memory runs out, the test should be the one to go.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")
    coordinator = Coordinator(plan)
    sound = [target for target in coordinator.test_each_alone() if target["together"]]
    if len(sound) > 1:
        coordinator.test_together(sound)
    _print({"step": "end"})
    os._exit(0)  # `multiprocessing` would wait for a worker that is stuck in the driver


class Coordinator:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._parts = plan["parts"]

    def test_each_alone(self) -> list[dict[str, Any]]:
        """Runs the parts in which a worker sees only its own device. Returns the devices that came through."""
        workers = self._open(self._import([Worker([target], 0, self._plan) for target in self._plan["targets"]]))
        if "host_copy" in self._parts:  # one at a time, as GPUs share their links to the host
            workers = [each for each in workers if self._ask([each], "host_copy", self._plan["copy_seconds"])]
        for part, arguments in (("memory", [self._plan["copy_seconds"]]), ("known_answer", [])):
            if part in self._parts:
                workers = self._ask(workers, part, *arguments)
        if "gemm" in self._parts:
            workers = self._ask(workers, "gemm", self._plan["gemm_seconds"])
        _stop(workers)
        return [each.target for each in workers]

    def test_together(self, targets: list[dict[str, Any]]) -> None:
        """Runs the parts in which a worker sees all the devices. No GPU ever has two processes on it."""
        store = open_scratch_file()
        copiers = [Worker(targets, 0, self._plan)] if "peer_copy" in self._parts else []
        ranks = [Worker(targets, rank, self._plan) for rank in range(len(targets)) if "all_reduce" in self._parts]
        ready = self._import([*copiers, *ranks])
        if copiers and copiers[0] in ready:
            for source, destination in itertools.permutations(range(len(targets)), 2):
                names = {"subject": targets[source]["subject"], "peer": targets[destination]["subject"]}
                self._ask(copiers, "peer_copy", source, destination, **names)
                if not copiers[0].running:
                    break
            _stop(copiers)
        if self._open([each for each in ranks if each in ready]) == ranks:
            self._ask(ranks, "all_reduce", f"/proc/self/fd/{store.fileno()}", self._plan["hang_after"])
        _stop(ranks)

    def _import(self, workers: list[Worker]) -> list[Worker]:
        return self._ask(workers, "import")

    def _open(self, workers: list[Worker]) -> list[Worker]:
        return self._ask(workers, "open")

    def _ask(self, workers: list[Worker], step: str, *arguments: object, **names: str) -> list[Worker]:
        """Has the workers do a step at the same time. Returns those that gave a right answer."""
        patience = self._plan["hang_after"]
        due = dict.fromkeys(workers, time.monotonic() + patience * (LOADING_PATIENCE if step in LOADING_STEPS else 1))
        for each in workers:
            each.send(step, arguments)
        well = []
        while due:
            left = min(due.values()) - time.monotonic()
            ready = wait([each.connection for each in due], min(max(left, 0), 60))
            for each in list(due):
                if each.connection in ready:
                    if (answer := each.receive()) is None:  # it is still at work
                        due[each] = time.monotonic() + patience
                        continue
                elif time.monotonic() >= due[each] and not each.connection.poll():
                    answer = {"hung": True}
                else:
                    continue
                del due[each]
                _print({"step": step, "subject": each.target["subject"], **names, **answer})
                broke = "error" in answer or "hung" in answer
                if broke or ("wrong" in answer and step not in ("peer_copy", "all_reduce")):
                    each.kill()
                else:
                    well.append(each)
                if broke and step == "all_reduce":
                    due = {other: min(at, time.monotonic() + AFTER_ERROR) for other, at in due.items()}
        return [each for each in workers if each in well]


def _stop(workers: list[Worker]) -> None:
    for each in workers:
        each.send("exit", ())
    deadline = time.monotonic() + 10
    for each in workers:
        each.join(deadline)


def _print(record: dict[str, Any]) -> None:
    print(f"\n{MARK}{json.dumps(record)}", flush=True)

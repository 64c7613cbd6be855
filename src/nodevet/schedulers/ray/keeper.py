"""Runs one `ray start --block`, and ends it in the way that Ray doesn't charge for.

Ray's own Python runs this file by its path, so it needs only the standard library. It talks JSON lines with the
supervisor on its standard input. When that closes, it ends the worker by itself.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # Ray's Python may not have nodevet, and must not get the packages that lie beside it
    sys.modules["nodevet"] = types.ModuleType("nodevet")
    sys.modules["nodevet"].__path__ = [str(Path(__file__).parents[2])]

from nodevet.runtime import process_tree
from nodevet.schedulers.ray import raylet

IDLE, PREEMPTION = 1, 2  # Ray's reasons for a drain
PATIENCE = 3.0  # seconds, for one call to the GCS
DRAIN_TAKEN_WITHIN = 10.0  # seconds for a slow head, however short the drain's deadline is
RAYLET_ENDS_WITHIN = 10.0
LOOK_EVERY = 5.0
END_RECORDED_WITHIN = 5.0  # by the head; with one more call and NOTICE, it fits in RAYLET_ENDS_WITHIN
NOTICE = 1.0  # seconds for the head to tell every caller that the worker was preempted
SETTLE = 2.0  # seconds for callers to fetch the last results, before a drain ends early


class Ending(str, Enum):  # noqa: UP042 - Ray's Python may be older than ours
    """How a worker ended."""

    DRAINED = "drained"
    DROPPED = "dropped"  # by the head
    HEADLESS = "headless"  # its head went away
    FAILED = "failed"


class Gcs:
    """What Ray's head says of one raylet. A call gives None if it doesn't answer."""

    def __init__(self, address: str, node: str) -> None:
        self._address = address
        self._node = node
        self._client: Any = None
        self._call: threading.Thread | None = None
        self.problem = ""

    def state(self) -> tuple[str, str] | None:
        """`alive`, `dead` or `unknown`, and the node's address."""

        def ask(client: Any) -> tuple[str, str]:
            from ray.core.generated.gcs_service_pb2 import GetAllNodeInfoRequest

            try:
                ours = GetAllNodeInfoRequest.NodeSelector(node_id=bytes.fromhex(self._node))
                nodes = client.get_all_node_info(timeout=PATIENCE, node_selectors=[ours])
            except (AttributeError, TypeError):  # an older Ray lists them all
                nodes = client.get_all_node_info(timeout=PATIENCE)
            found = [node for node in nodes.values() if node.node_id.hex() == self._node]
            return ("dead" if found[0].state else "alive", found[0].node_manager_address) if found else ("unknown", "")

        answer: tuple[str, str] | None = self._ask(ask)
        return answer

    def drain(self, reason: int, message: str, deadline: float) -> bool:
        answer = self._ask(lambda client: client.drain_node(self._node, reason, message, int(deadline * 1000)))
        return bool(answer and answer[0])

    def _ask(self, question: Callable[[Any], Any]) -> Any:
        answers = []

        def run() -> None:
            try:
                from ray._raylet import GcsClient

                self._client = self._client or GcsClient(address=self._address)
                answers.append(question(self._client))
            except Exception as error:
                self.problem = f"{type(error).__name__}: {error}"

        if not (self._call and self._call.is_alive()):
            self.problem = "no answer"
            self._call = threading.Thread(target=run, daemon=True)
            self._call.start()
            self._call.join(PATIENCE + 1)
        return answers[0] if answers else None


class Keeper:
    """The parent of one worker's processes."""

    def __init__(self, command: list[str], last_deadline: float) -> None:
        self._last_deadline = last_deadline
        self._wrapper = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        self._status: int | None = None  # the wrapper's
        self._raylet = 0
        self._gcs = Gcs("", "")
        self._joined = self._drained = self._complained = self._orphaned = False
        self._reason = ""
        self._deadline = 0.0
        self._told_deadline = 0.0  # the one that Ray knows, which may be earlier
        self._head_deadline = 0.0  # by when the head must have taken the drain
        self._failed: list[int] = []  # the processes whose tasks wait to be retried
        self._busy_at = self._next_count = 0.0
        self._end_at = float("inf")
        self._signalled = self._next_look = 0.0
        self._unread = b""

    def run(self) -> None:
        """Follows the worker to its end, and then tells the supervisor how it ended."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: self._drain("nodevet: told to stop", self._last_deadline, True))
        with contextlib.suppress(ImportError):
            import ray._raylet  # noqa: F401  # takes seconds, which a drain must not wait for
        while not (how := self._step()):
            self._listen(0.02 if self._reason else 0.25)
        process_tree.end_descendants(0 if how is Ending.DROPPED else 1)
        self._reap()
        _send(ended=how.value, status=self._status)

    def _step(self) -> Ending | None:
        self._reap()
        if not self._raylet:
            self._find_raylet()
        if not self._raylet:
            return Ending.DRAINED if self._reason else None if self._status is None else Ending.FAILED
        if not raylet.is_running(self._raylet):
            return Ending.DRAINED if self._reason else self._cause_of_death()
        if self._reason:
            return self._wind_down()
        if time.monotonic() >= self._next_look:
            state, address = self._gcs.state() or ("", "")
            if state == "alive" and not self._joined:
                self._joined = True
                _send(joined=address)
            self._next_look = time.monotonic() + LOOK_EVERY * self._joined
            if state == "dead":  # a frozen raylet holds its tasks until its processes are gone
                return Ending.DROPPED
        return None

    def _cause_of_death(self) -> Ending:
        if not self._joined:
            return Ending.FAILED
        return Ending.DROPPED if (self._gcs.state() or ("unknown",))[0] != "unknown" else Ending.HEADLESS

    def _wind_down(self) -> Ending | None:
        if not self._joined:
            if not (state := self._gcs.state()):  # the worker may have tasks already
                self._warn_of_head()
                return Ending.DRAINED if time.time() > max(self._end_at, self._head_deadline) else None
            if state[0] != "alive":
                return Ending.DRAINED  # Ray would accept a drain for a node that it doesn't know yet, and forget it
        self._joined = True
        if not self._drained and not self._signalled:
            self._drained = self._gcs.drain(PREEMPTION, self._reason, self._told_deadline)
            if not self._drained:
                self._warn_of_head()
        if self._drained and self._only_failed_tasks_are_left():
            self._end_at = min(self._end_at, self._told_deadline)
        # Only SIGTERM to the raylet, after the drain's deadline, is free for both tasks and actors.
        if not self._signalled and time.time() > self._end_at + 0.2:
            state = self._gcs.state()
            if state and state[0] == "dead":  # frozen, most likely; nothing is left to save
                return Ending.DROPPED
            if self._drained or time.time() > self._head_deadline:
                self._end_raylet(END_RECORDED_WITHIN if state else 0)
        if self._signalled and time.monotonic() > self._signalled + RAYLET_ENDS_WITHIN:
            _send(warning="the raylet has not ended; killing the worker, which may cost its tasks a retry")
            return Ending.DRAINED
        return None

    def _warn_of_head(self) -> None:
        """Says once that the head has not taken the drain, and pauses before the next try."""
        if not self._complained:
            self._complained = True
            _send(warning=f"Ray's head did not take the drain ({self._gcs.problem}), so tasks may be charged")
        time.sleep(0.5)

    def _end_raylet(self, patience: float) -> None:
        """Sends SIGTERM, and keeps the raylet from closing its port until callers know why it went.

        A caller charges its task when that port closes, unless the head has told it of the preemption by then.
        """
        self._signalled = time.monotonic()
        with raylet.delaying_exit(self._raylet), contextlib.suppress(ProcessLookupError):
            os.kill(self._raylet, signal.SIGTERM)
            while time.monotonic() < self._signalled + patience and (self._gcs.state() or ("alive",))[0] == "alive":
                time.sleep(0.05)
            time.sleep(NOTICE)

    def _only_failed_tasks_are_left(self) -> bool:
        now = time.monotonic()
        if now < self._next_count:
            return False
        self._next_count = now + 0.2
        if not (self._failed and self._busy_at) or raylet.has_work(self._raylet, self._failed):
            self._busy_at = now
        return now > self._busy_at + SETTLE and time.time() > self._told_deadline

    def _drain(self, reason: str, seconds: float, enforce: bool, told: float | None = None) -> None:
        """Begins a drain, or enforces the one under way. Ray keeps the first deadline that it is given."""
        if not self._reason:
            self._reason, self._deadline = reason, time.time() + seconds
            self._head_deadline = time.time() + DRAIN_TAKEN_WITHIN
            self._told_deadline = self._deadline if told is None else time.time() + told
        if enforce:
            self._end_at = min(self._end_at, max(self._deadline, time.time() + seconds))

    def _listen(self, seconds: float) -> None:
        if not select.select([] if self._orphaned else [0], [], [], seconds)[0]:
            return
        try:
            data = os.read(0, 65536)
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        for order in map(json.loads, lines):
            if "drain" in order:
                self._drain(order["drain"], order["seconds"], order["enforce"], order["told"])
            self._failed = order.get("failed", self._failed)
            if order.get("now"):
                alive = (self._gcs.state() or ("",))[0] == "alive"  # then a deadline that Ray has heard must pass
                self._end_at = min(self._end_at, self._told_deadline if alive else time.time())
            if "if_idle" in order and self._joined and not self._reason and self._gcs.drain(IDLE, order["if_idle"], 0):
                self._drained, self._reason = True, order["if_idle"]
        if not data:
            self._orphaned = True
            self._drain("nodevet: its supervisor has ended", self._last_deadline, True)

    def _find_raylet(self) -> None:
        if pid := raylet.find():
            with contextlib.suppress(OSError, KeyError):
                flags = raylet.read_flags(pid)
                self._raylet, self._gcs = pid, Gcs(flags["--gcs-address"], flags["--node_id"])

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._wrapper.pid:
                    self._status = self._wrapper.returncode = os.waitstatus_to_exitcode(ended[1])


def _send(**message: object) -> None:
    with contextlib.suppress(OSError):
        os.write(0, json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    process_tree.adopt_orphans()
    Keeper(sys.argv[2:], float(sys.argv[1])).run()
    os._exit(0)  # a call to the GCS may be stuck

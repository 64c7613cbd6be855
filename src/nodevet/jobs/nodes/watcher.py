"""Ends a running job that has no future: a fault has hit it, it has lost a node, or it has stalled."""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from nodevet.config.hosts import fold
from nodevet.jobs.nodes.ending import Ending
from nodevet.jobs.nodes.interfaces import JobNodes
from nodevet.jobs.nodes.messages import Question, Request
from nodevet.jobs.process import JobProcess
from nodevet.runtime import process_tree
from nodevet.runtime.threads import start_thread

if TYPE_CHECKING:
    from nodevet.jobs.nodes.stall import StallDetector

LOOK_EVERY = 1.0
SRUN_GRACE = 2.0  # seconds; SIGTERM makes srun kill its tasks and leave


class JobWatcher:
    """Waits for a job's command, and may end it on all its nodes, with `grace` seconds from SIGTERM to SIGKILL."""

    def __init__(self, nodes: JobNodes, grace: float, *, kill_on_fault: bool, stall: "StallDetector | None") -> None:
        self.ending: Ending | None = None  # why it ended the job
        self._nodes = nodes
        self._grace = grace
        self._kill_on_fault = kill_on_fault
        self._stall = stall
        self._over = threading.Event()
        self._killing = threading.Lock()

    def wait(self, process: JobProcess) -> int:
        """Returns the command's exit status."""
        pid = process.pid
        process_tree.adopt_orphans()
        if self._kill_on_fault:
            self._nodes.watch(self._end_for_fault)
        if self._stall or len(self._nodes.names) > 1:
            start_thread(lambda: self._look(pid))
        status = process.wait()
        with self._killing:  # the rest of its processes may still be going
            self._over.set()
        self._nodes.watch(None)
        return status

    def _look(self, pid: int) -> None:
        while not self._over.wait(min(self._stall.every, LOOK_EVERY) if self._stall else LOOK_EVERY):
            if (silent := self._nodes.silent()) and (self._kill_on_fault or self._waits_only_for_silent_nodes()):
                self._end(Ending(f"{fold(silent)} is a suspect: it does not answer", nodes=silent))
            elif self._stall and self._stall.has_stalled(pid):
                self._end(self._stall.explain())

    def _waits_only_for_silent_nodes(self) -> bool:
        """Whether the ranks elsewhere have ended. srun would wait minutes, until Slurm gives the node up."""
        if not self._find_sruns():
            return False
        answers = self._nodes.ask(Question(Request.SAMPLE)).values()
        return all(answer.activity and not answer.activity.tasks for answer in answers)

    def _end_for_fault(self, node: str, fault: str) -> None:
        who = node if len(self._nodes.names) > 1 else "the node"
        self._end(Ending(f"{who} is at fault: {fault}", nodes=[node]))

    def _end(self, ending: Ending) -> None:
        with self._killing:
            if self._over.is_set():
                return
            self.ending, ours = ending, self._nodes.own_processes()
            self._over.set()
            if sruns := self._find_sruns():  # a signal to srun would give its tasks no grace
                deadline = time.monotonic() + self._grace
                self._nodes.tell(Question(Request.TERMINATE))
                process_tree.end_descendants(self._grace, spare=ours | sruns)
                while self._find_sruns() and time.monotonic() < deadline:
                    time.sleep(0.05)
                self._nodes.tell(Question(Request.KILL))
            process_tree.end_descendants(SRUN_GRACE if sruns else self._grace, spare=ours)

    def _find_sruns(self) -> set[int]:
        found = set()
        for pid in process_tree.descendants(spare=self._nodes.own_processes()):
            with contextlib.suppress(OSError, ValueError):
                if process_tree.read_stat(pid).name == b"srun":
                    found.add(pid)
        return found

"""What a guarded task does when it has failed. It runs in Ray's worker, so it needs only the standard library.

It speaks the gate's protocol to the worker's supervisor, on one connection: `blame`, and then `wait` if it wants to be
retried. Until each reply, the supervisor sends an empty line every second, to show that it is alive.
"""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback

from nodevet.api.gate import GREETING, MAX_REPLY, NODE_AT_FAULT, QUICK_TIMEOUT, Reply, connect, sockets
from nodevet.jobs.answers import FRESH
from nodevet.jobs.gate import say
from nodevet.jobs.job import Job

SOCKET_VARIABLE = "NODEVET_RAY_SOCKET"  # the supervisor sets it
AGENT_VARIABLE = "NODEVET_RAY_AGENT"  # the agent's socket, for when no supervisor answers
ANNOUNCED_SUFFIX = ".used"  # of the file beside the socket that says that guarded tasks run here
CHECKED_AT = "_nodevet_checked_at"  # an attribute of an exception that a guard has seen
WAKE_EVERY = 0.1  # seconds; `ray.cancel` doesn't interrupt a system call


@functools.cache
def announce_guard() -> None:
    """Tells the supervisor, once a process, that its worker runs guarded tasks. It can't block, as a socket could."""
    if path := os.environ.get(SOCKET_VARIABLE):
        with contextlib.suppress(OSError):
            os.close(os.open(path + ANNOUNCED_SUFFIX, os.O_CREAT | os.O_WRONLY, 0o600))


class TaskFailure:
    """An exception of a guarded task that `began` at that monotonic time."""

    def __init__(self, error: Exception, began: float, max_requeues: int) -> None:
        self._error = error
        self._began = began
        self._max_requeues = max_requeues
        self._cancelled = threading.Event()

    def handle(self) -> None:
        """Returns if the exception stands. If the task is to be retried, its process ends in here."""
        try:
            if self._needs_check():
                self._check_node()
                vars(self._error)[CHECKED_AT] = time.monotonic()
        except Exception as problem:  # nothing of ours may replace the task's own exception
            if not self._cancelled.is_set():
                say(f"could not have the node checked: {problem!r}")

    async def handle_in_thread(self) -> None:
        """Like `handle`, while the actor's other calls go on."""
        import asyncio

        try:
            await asyncio.to_thread(self.handle)
        finally:
            self._cancelled.set()

    def _needs_check(self) -> bool:
        ray = sys.modules.get("ray")
        if not (ray and ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE):
            return False  # a plain call, as in a unit test
        if isinstance(self._error, ray.exceptions.RayTaskError | ray.exceptions.TaskCancelledError):
            return False  # another task's, passed on by `ray.get`
        if type(self._error).__name__ == "AsyncioActorExit":  # how `exit_actor` leaves an async actor
            return False
        return bool(vars(self._error).get(CHECKED_AT, 0) < self._began)  # else an inner guard has just checked

    def _check_node(self) -> None:
        task = Job.from_environment()
        task.began -= time.monotonic() - self._began
        why = "no `nodevet ray worker` started this worker"
        if path := os.environ.get(SOCKET_VARIABLE):
            try:
                with contextlib.closing(PatientConnection(path, self._cancelled)) as supervisor:
                    reply = supervisor.ask(["blame", f"since={task.began_at:.3f}", *task.gpus.words()])
                    if reply.status == NODE_AT_FAULT:
                        self._wait_for_retry(supervisor, reply.sentence)
                return
            except OSError as error:
                if self._cancelled.is_set():
                    return
                why = f"the worker's supervisor does not answer ({error.strerror or error})"
                say(why)
        if (answer := self._ask_agent(task)) and answer.status == NODE_AT_FAULT:
            self._add_note(f"{answer.sentence}; but {why}, so the task can't be moved")

    def _ask_agent(self, task: Job) -> Reply | None:
        words = ["blame", f"since={task.began_at:.3f}", *task.gpus.words(), "fresh", f"within={FRESH}"]
        named = os.environ.get(AGENT_VARIABLE)
        for path in sockets([named] if named else []):
            with contextlib.suppress(OSError):
                # A hung agent must not use up the time that slow checks are given.
                with contextlib.closing(PatientConnection(path, self._cancelled)) as agent:
                    agent.ask(["ping"])
                with contextlib.closing(PatientConnection(path, self._cancelled)) as agent:
                    return agent.ask(words, FRESH + QUICK_TIMEOUT)
        return None

    def _wait_for_retry(self, supervisor: "PatientConnection", fault: str) -> None:
        import ray

        context = ray.get_runtime_context()
        in_actor = bool(context.get_actor_id())
        if (moves := _count_move(context.get_task_id())) >= self._max_requeues:
            self._add_note(f"{fault}; but the task has been moved {moves} times, so its exception stands")
            return
        alone = threading.current_thread() is threading.main_thread()  # else other calls may run in this process
        reply = supervisor.ask(["wait", "actor" if in_actor else "", "alone" if alone else ""])
        if reply.status != NODE_AT_FAULT:
            self._add_note(f"{fault}; but {reply.sentence}")
            return
        # If Ray has no retry for the task, its log is the only place where this exception is seen.
        failure = "".join(traceback.format_exception(self._error))
        say(f"{fault}; waiting for the worker to be removed, so that Ray retries the task. It failed with:\n{failure}")
        give_up = time.monotonic() + float(reply.sentence)
        while time.monotonic() < give_up:
            if self._cancelled.wait(WAKE_EVERY):
                return
        if in_actor:
            self._add_note(f"{fault}; but the worker was not removed")
            return
        say("the worker still runs other tasks; ending this process, which costs the task one of its retries")
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(NODE_AT_FAULT)

    def _add_note(self, sentence: str) -> None:
        self._error.add_note(f"nodevet: {sentence}")


class PatientConnection:
    """A connection of the gate protocol that skips empty lines, and can be cancelled. Its methods raise `OSError`."""

    def __init__(self, path: str, cancelled: threading.Event) -> None:
        self._socket = connect(path, WAKE_EVERY)
        self._cancelled = cancelled

    def ask(self, words: list[str], patience: float = QUICK_TIMEOUT) -> Reply:
        """Gives up when nothing has come for `patience` seconds."""
        self._socket.sendall(GREETING + " ".join("".join(word.split()) for word in words).encode() + b"\n")
        line, heard = b"", time.monotonic()
        while not line.endswith(b"\n"):
            if self._cancelled.is_set() or time.monotonic() > heard + patience:
                raise TimeoutError(f"nothing for {patience:g}s")
            with contextlib.suppress(TimeoutError):
                if not (chunk := self._socket.recv(4096)) or len(line) > MAX_REPLY:
                    raise ConnectionError("the connection ended")
                line, heard = (line + chunk).lstrip(b"\n"), time.monotonic()
        status, _, sentence = line.decode(errors="replace").strip().partition(" ")
        return Reply(int(status), sentence)

    def close(self) -> None:
        self._socket.close()


def _count_move(task_id: str) -> int:
    """How often a bad node has failed this task before. Ray's own attempt number counts innocent retries too."""
    from ray.experimental import internal_kv

    key = f"moves/{task_id}"
    moves = int(internal_kv._internal_kv_get(key, namespace="nodevet") or 0)
    internal_kv._internal_kv_put(key, str(moves + 1), namespace="nodevet")
    return moves

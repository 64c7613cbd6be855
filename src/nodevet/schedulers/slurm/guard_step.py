"""One `srun` step with a guard on each node. Questions go to all on its input, and answers come on its output."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec

from nodevet.config.hosts import fold
from nodevet.jobs.nodes.messages import Answer, Question
from nodevet.jobs.nodes.options import GuardOptions
from nodevet.model import one_line
from nodevet.runtime.threads import start_thread
from nodevet.schedulers.slurm import node_guard_main
from nodevet.schedulers.slurm.node_guard_main import LAST, PREFIX
from nodevet.schedulers.slurm.own_job import node_names

MAX_ANSWER = 4_000_000
MAX_LINE = 4096
LEAVE_WITHIN = 3.0  # seconds; srun never ends by itself while one of its nodes is dead
# All others describe the job's own tasks, and srun would take them for options.
_KEPT = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_SACK_SOCKET", "SLURM_UMASK")
_OPTIONS = (
    *("--overlap", "--whole", "--mem=0"),  # it sees all that the job has, and takes nothing from the job's steps
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),  # it outlives the loss of a node
    *("--job-name=nodevet", "--ntasks-per-node=1", "--mpi=none", "--cpu-bind=none", "--input=all", "--export=ALL"),
)
_TASK_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: (.*)")
_NOT_LAUNCHED = re.compile(r"srun: error: (?:Task launch for \S+ failed on node|Node failure on) ([^\s:]+)")


class Heard(NamedTuple):
    node: str
    answer: Answer


class GuardEnded(NamedTuple):
    node: str
    why: str


class Unreachable(NamedTuple):
    node: str


class GuardStep:
    """Starts at once, or raises `OSError`. It ends when its input does, so also if we are killed."""

    def __init__(self, nodes: Collection[str], options: GuardOptions, gpus_per_node: int) -> None:
        self.last_error = ""  # of srun or of a guard
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _KEPT or not name.startswith(("SLURM_", "SRUN_", "_SLURM_"))
        }
        where = f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={fold(nodes)}"
        gpus = [f"--gpus-per-node={gpus_per_node}"] if gpus_per_node else []
        argument = json.dumps(msgspec.to_builtins(options))  # msgspec refuses a path that isn't UTF-8
        guard = sys.executable, "-P", "-m", node_guard_main.__name__, argument
        self._process = subprocess.Popen(
            ["srun", *_OPTIONS, *where, *gpus, *guard],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the job
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output, self.pid = self._process.stdin, self._process.stdout, self._process.pid
        self._unsent: deque[bytes] = deque()
        self._sendable = threading.Semaphore(0)
        start_thread(self._write)

    def send(self, question: Question) -> None:
        """Never blocks. If srun is stuck, its nodes fall silent."""
        self._queue(msgspec.json.encode(question) + b"\n")

    def _queue(self, line: bytes) -> None:
        self._unsent.append(line)
        self._sendable.release()

    def _write(self) -> None:
        """In a thread, since a round of many pairs is more than a pipe holds. An empty line ends the input."""
        with contextlib.suppress(OSError), self._input:
            while self._sendable.acquire() and (line := self._unsent.popleft()):
                while line:
                    line = line[os.write(self._input.fileno(), line) :]

    def events(self) -> Iterator[Heard | GuardEnded | Unreachable]:
        """What happens in the step, until srun ends."""
        pieces: dict[bytes, bytes] = {}
        while line := self._output.readline(MAX_LINE):
            words = line.removesuffix(b"\n").split(b" ", 3)
            if len(words) < 4 or words[0] != PREFIX:
                yield from self._read_message(one_line(line.decode(errors="replace")))
                continue
            _, node, more, piece = words
            whole = (pieces.pop(node, b"") + piece)[:MAX_ANSWER]
            if more != LAST:
                pieces[node] = whole
                continue
            with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                yield Heard(node.decode(), msgspec.json.decode(whole, type=Answer))

    def close(self) -> None:
        """Lets the guards finish what they were told, and ends srun."""
        self._queue(b"")
        for patience, end in ((LEAVE_WITHIN, self._process.terminate), (1, self._process.kill)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            end()

    def _read_message(self, line: str) -> Iterator[GuardEnded | Unreachable]:
        if ended := _TASK_ENDED.match(line):
            yield from (GuardEnded(node, self.last_error or ended[2]) for node in node_names(ended[1]))
        elif lost := _NOT_LAUNCHED.match(line):
            yield from map(Unreachable, node_names(lost[1]))
        elif line:
            self.last_error = line

"""`nodevet run`: keeps a job off a bad node, and says whose fault it was when the job fails."""

import posix
import time

from nodevet.api import gate
from nodevet.api.gate import NODE_AT_FAULT
from nodevet.jobs import environment
from nodevet.jobs.command import OWN_75, JobProcess, say

MAX_REQUEUES = 3
FRESH = 120  # seconds for the checks after a failure
RESTART = 10  # seconds for an agent that has died to come back; its unit restarts it after two
RETRY = 0.2
INTERRUPTED = 130
CANNOT_TELL = "cannot tell whether the node is at fault: "


class Moment:
    """When a job began."""

    def __init__(self) -> None:
        self.clock, self._since_boot = time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)

    def by_the_wall_clock(self) -> float:
        """As it is set now. If it has been set since, the agent has moved its faults by as much."""
        return time.time() - (time.clock_gettime(time.CLOCK_BOOTTIME) - self._since_boot)


class Guard:
    """Asks the agent only. `extras.FullGuard` adds what needs more to be loaded."""

    named = False  # the agent's socket was given
    expects_agent = False  # its absence is worth a word

    def __init__(self, sockets: list[str], gpus: str | None = None, max_requeues: int = MAX_REQUEUES) -> None:
        self.sockets = sockets
        self.gpus = environment.gpu_words(gpus)
        self.max_requeues = max_requeues
        self.met = ""  # the socket of the first agent that we met

    def run(self, argv: list[str]) -> int:
        began = Moment()  # before the gate, so that no fault can slip in between
        if obstacle := self.obstacle():
            return _end(NODE_AT_FAULT, f"the job was not started: {obstacle}")
        command = JobProcess(argv)
        started = bool(command.pid)
        status, ended_for = self.wait(command)
        own = OWN_75 if status == NODE_AT_FAULT else status
        outcome = [f"job={environment.job_id()}", f"status={status}"]
        if not ended_for and (not status or command.interrupted):
            if not command.interrupted:
                gate.ask_first(self.sockets, ["job", *outcome], 2)
            elif status == INTERRUPTED:  # a shell stops its script only if we die of the same signal
                posix.kill(posix.getpid(), status - 128)
            return own
        at_fault, why = self.blame(began, outcome)
        how = "was ended" if ended_for else f"failed with status {status}" if started else "could not start"
        if ended_for and not at_fault:
            at_fault, why = True, ended_for
        if not at_fault:
            return _end(own, f"the job {how}{f', given as {own}' if own != status else ''}; {why}")
        if (count := environment.requeues()) >= self.max_requeues:
            return _end(own or 1, f"the job {how}; {why}; but it has been requeued {count} times, so its status stands")
        return _end(NODE_AT_FAULT, f"the job {how}; {why}")

    def obstacle(self) -> str:
        absent = (3, f"no agent listens at {self.sockets[0]}") if self.expects_agent else (0, "")
        status, sentence = self._ask(self.sockets, ["gate"], gate.QUICK_TIMEOUT) or absent
        if status > 1:
            say(f"{sentence}; starting all the same")
        return sentence if status == 1 else ""

    def wait(self, command: JobProcess) -> tuple[int, str]:
        """Its status, and why we ended it, if we did."""
        return command.wait(), ""

    def blame(self, began: Moment, outcome: list[str]) -> tuple[bool, str]:
        """An agent that has died is waited for: only it knows of silences, and of faults that have cleared."""
        hung_after, ours = time.monotonic() + FRESH, [self.met] if self.met else self.sockets
        agents = self._ask_blame(ours, began, outcome)
        if not agents and self._is_due_back():
            if why := self.scripts_blame():
                return True, why
            deadline = min(time.monotonic() + RESTART, hung_after)
            while not agents and time.monotonic() < deadline:
                time.sleep(RETRY)
                agents = self._ask_blame(ours, began, outcome)
        if not agents:  # another agent has other checks, so it can only say that the node is at fault
            others = self._ask_blame([path for path in self.sockets if path not in ours], began, outcome)
            if others and others[0]:
                return others
        return self.own_blame(agents)

    def scripts_blame(self) -> str:
        """Why the user's script finds the node at fault, or ""."""
        return ""

    def own_blame(self, agents: tuple[bool, str] | None) -> tuple[bool, str]:
        """What we say, given the agent's answer."""
        if agents:
            return agents
        from nodevet.jobs.extras import blame_alone

        return blame_alone(None)

    def _is_due_back(self) -> bool:
        """A socket outlives its agent; but a user's own may be left over from another allocation."""
        last = self.sockets[-1]
        return bool(self.met) or ((self.named or last == gate.SYSTEM_SOCKET) and posix.access(last, posix.F_OK))

    def _ask_blame(self, sockets: list[str], began: Moment, outcome: list[str]) -> tuple[bool, str] | None:
        answer = gate.spoken(self._ask(sockets, blame_request(began, outcome), FRESH + gate.QUICK_TIMEOUT))
        if not answer:
            return None
        status, sentence = answer
        return status == NODE_AT_FAULT, sentence if status in (0, NODE_AT_FAULT) else f"{CANNOT_TELL}{sentence}"

    def _ask(self, sockets: list[str], words: list[str], timeout: float) -> tuple[int, str] | None:
        for path in sockets:
            if answer := gate.ask_first([path], [*words, *self.gpus], timeout):
                self.met = self.met or path
                return answer
        return None


def blame_request(began: Moment, outcome: list[str]) -> list[str]:
    return ["blame", "fresh", f"within={FRESH}", f"since={began.by_the_wall_clock():.3f}", *outcome]


def _end(status: int, sentence: str) -> int:
    say(sentence)
    return status

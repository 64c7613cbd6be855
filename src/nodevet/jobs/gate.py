"""The one gate: whether a job may start, and whose fault its failure was. It asks the agent, and then the fallback."""

import posix
import sys
import time

from nodevet.api.gate import (
    LOCK_SUFFIX,
    NO_ANSWER,
    NODE_AT_FAULT,
    QUICK_TIMEOUT,
    REFUSED,
    Reply,
    ask_first,
    user_folder,
)
from nodevet.jobs.answers import FRESH, RESTART, Attribution, Obstacle
from nodevet.jobs.job import Job

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from nodevet.jobs.assessment import Assessment
    from nodevet.jobs.fallback import Fallback

RETRY = 0.2


def say(sentence: str) -> None:
    """Writes a line on standard error. Neither a closed stream nor a full disk under the job's log may end a guard."""
    try:  # noqa: SIM105 - contextlib is too slow to load
        sys.stderr.write(f"nodevet: {sentence}\n")
    except (OSError, AttributeError):
        pass


class Gate:
    """Answers for this node. Its methods block, and several threads may call them at once.

    `sockets` are tried in order. If they are `named`, the user expects an agent there. A `fallback` is made when the
    agent first fails to answer, unless one is given with checks of the user's own.
    """

    def __init__(
        self,
        sockets: list[str],
        *,
        named: bool = False,
        fallback: "Fallback | None" = None,
        log: "Callable[[str], object]" = say,
    ) -> None:
        self.sockets = sockets
        self._named = named
        self._fallback = fallback
        self._log = log
        self._met: str | None = None  # the first socket that ever had an agent
        self._away: tuple[float, float] | None = None  # the first and last of a series of unanswered requests
        self._warned: set[str] = set()

    @property
    def fallback(self) -> "Fallback":
        if not self._fallback:
            from nodevet.jobs.fallback import Fallback

            self._fallback = Fallback()
        return self._fallback

    @property
    def runs_checks(self) -> bool:
        """Whether the answers now rest on checks that run here, and not only on an agent."""
        return self._away is not None or self._has_own_checks

    @property
    def _has_own_checks(self) -> bool:
        return bool(self._fallback and self._fallback.has_own_checks)

    def find_obstacle(
        self, job: Job, *, fresh: bool = False, confirmed: bool = False, starts: bool = True
    ) -> Obstacle | None:
        """Why the job may not start, if it may not. With `confirmed`, a check that has failed only once is let off.

        Without `starts`, no work follows a yes, so no test need give way to it.
        """
        words = ["gate", *job.gpus.words(), "job" if _is_placed() else "", "" if starts else "status"]
        reply = self.ask_fresh(words, FRESH) if fresh else self.ask(words)
        if reply and reply.answered and reply.status in (REFUSED, NO_ANSWER):
            return Obstacle(reply.sentence)
        assessment = self.assess(reply, fresh=fresh)
        if assessment and (obstacle := (assessment.confirmed() if confirmed else assessment).find_obstacle(job.gpus)):
            return obstacle
        doubt = assessment.doubt if assessment else None
        absent = (
            f"no agent listens at {self.sockets[0]}" if self._named and not (reply or self._has_own_checks) else None
        )
        if assessment and any(source.file for source in assessment.sources):
            absent = "the agent does not answer, so its last verdict stands"
        warnings = {each for each in (reply.sentence if reply and reply.status else absent, doubt) if each}
        for warning in sorted(warnings - self._warned):
            self._log(f"{warning}; going on all the same")
        self._warned = warnings
        return None

    def blame(self, job: Job, status: int | None = None) -> Attribution:
        """Whether a fault has overlapped the job. With its exit `status`, the outcome goes into the history."""
        ours = [self._met] if self._met else self.sockets
        reply = self._ask_blame(ours, job, status)
        if reply and reply.status == NODE_AT_FAULT:
            return Attribution.from_reply(reply.status, reply.sentence)
        assessment = self.assess(reply, fresh=True, after_failure=True)
        found = self.fallback.find_fault_since(assessment, job) if assessment else None
        if found and found.node_at_fault:
            return found
        if not reply and self._is_agent_expected():  # only the agent knows of faults that have cleared
            reply = self._ask_blame_after_restart(ours, job, status)
        # Another agent has other checks, so it can only say that the node is at fault.
        last = reply or self._ask_blame([path for path in self.sockets if path not in ours], job, status)
        answer = Attribution.from_reply(last.status, last.sentence) if last else None
        if answer and answer.culprit in ("node", "shared"):
            return answer
        if found:
            return found
        if assessment and assessment.doubt:
            return Attribution("unknown", assessment.doubt)
        if reply and answer:
            return answer
        if not self._met and assessment and assessment.only_scripts:
            return Attribution("job", f"{' and '.join(self.fallback.scripts)} passes")
        return Attribution("unknown", "no critical fault is known now, but no agent watched the run")

    def record_blame(self, job: Job, status: int) -> None:
        """Puts the job's outcome into the agent's history, with this node's culprit. No check runs afresh."""
        self.ask(_blame_request(job, status), sockets=[self._met] if self._met else None)

    def record(self, job: Job, status: int, uid: str = "") -> None:
        """Puts the job's outcome into the agent's history. Only an operator may give another user's `uid`."""
        self.ask(["job", f"job={job.id}", f"status={status}", uid and f"uid={uid}"], 2)

    def assess(self, reply: Reply | None, *, fresh: bool, after_failure: bool = False) -> "Assessment | None":
        """What the fallback adds to this reply of the agent. None if the agent speaks for everything."""
        agent = reply.socket if reply and reply.answered else None
        if agent and not self._has_own_checks:
            return None
        return self.fallback.assess(self.sockets, agent, fresh=fresh, after_failure=after_failure)

    def ask(self, words: list[str], timeout: float = QUICK_TIMEOUT, sockets: list[str] | None = None) -> Reply | None:
        """The reply of the first agent that listens, or None if none does."""
        asked = time.monotonic()
        reply = ask_first(self.sockets if sockets is None else sockets, words, timeout)
        if reply:
            self._met = self._met or reply.socket
        if reply and reply.answered:
            self._away = None
        else:
            now, away = time.monotonic(), self._away
            # If nobody has asked for long, the agent may have come back and died again.
            self._away = (away[0] if away and asked - away[1] < RESTART else now), now
        return reply

    def ask_fresh(self, words: list[str], within: float, sockets: list[str] | None = None) -> Reply | None:
        """Like `ask`, after a fresh run of the checks for at most `within` seconds."""
        # A hung agent must not use up the time that slow checks are given.
        reply = self.ask(["ping"], min(QUICK_TIMEOUT, within / 3), sockets)
        if not (reply and reply.answered):
            return reply
        return self.ask([*words, "fresh", f"within={within:.3f}"], within + min(QUICK_TIMEOUT, within / 8), sockets)

    def _ask_blame(self, sockets: list[str], job: Job, status: int | None) -> Reply | None:
        reply = self.ask_fresh(_blame_request(job, status), FRESH, sockets) if sockets else None
        return reply if reply and reply.answered else None

    def _ask_blame_after_restart(self, sockets: list[str], job: Job, status: int | None) -> Reply | None:
        """Asks again, and goes on asking while the agent has only just gone."""
        give_up = time.monotonic() + FRESH  # on one that comes back each time, and never answers this
        while not (reply := self._ask_blame(sockets, job, status)):
            away = self._away
            if (away and away[1] - away[0] >= RESTART) or time.monotonic() > give_up:
                break
            time.sleep(RETRY)
        return reply

    def _is_agent_expected(self) -> bool:
        """Whether an agent has run here. Its files outlive it, but a user's may be from another allocation."""
        chosen = self.sockets[0] if self._named else None
        expected = [path for path in self.sockets if path == chosen or not path.startswith(user_folder() + "/")]
        # An agent that starts removes the old socket for a moment, but never its lock.
        files = (path + suffix for path in expected for suffix in ("", LOCK_SUFFIX))
        return bool(self._met) or any(posix.access(file, posix.F_OK) for file in files)


def _is_placed() -> bool:
    """Whether we are in a Slurm job or a pod. A test waits for those, so a worker that waited for it would hang."""
    return b"SLURM_JOB_ID" in posix.environ or b"KUBERNETES_SERVICE_HOST" in posix.environ


def _blame_request(job: Job, status: int | None) -> list[str]:
    outcome = [] if status is None else [f"job={job.id}", f"status={status}"]
    return ["blame", f"since={job.began_at:.3f}", *outcome, *job.gpus.words()]

"""Weighs the clues of one run: tells the cause from its victims, and names a node only on proof."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

from msgspec.structs import replace

from nodevet.jobs.output.evidence import WENT_ON, Clue, RunEvidence
from nodevet.jobs.output.layout import short_name
from nodevet.jobs.output.prefixes import Origin
from nodevet.jobs.output.result import OutputBlame
from nodevet.jobs.output.rules import CAUSES, OF_JOB, OF_NODE, OF_SYSTEM, LineKind
from nodevet.model import Culprit, one_line

MAX_AT_FAULT = 2  # more hosts than this do not break at once by chance
MAX_SUSPECTS = 8
MAX_RANKS_ON_HOST = 8  # it serves only to see that a fault is shared, never to name a node

_LOCAL_MOUNTS = frozenset({"/tmp", "/dev", "/var", "/local", "/raid", "/proc", "/sys"})
_NO_LABEL = frozenset({"", "slurmstepd", "error"})
_WAITING = frozenset({LineKind.TIMEOUT, LineKind.VICTIM})
_ENDINGS = frozenset({LineKind.STOP, LineKind.CANCEL, LineKind.EXIT})


class RunJudge:
    """Judges a run. `allocation` maps short names in lower case to their spelling, and is empty if unknown."""

    def __init__(self, run: RunEvidence, allocation: Mapping[str, str]) -> None:
        self._layout = run.layout
        self._allocation = allocation
        self._steps = run.steps
        self._all = list(run)
        self._last_of = {clue.kind: clue for clue in self._all}
        self._next_failure: dict[Clue, Clue] = {}
        for clue, following in reversed(list(pairwise(self._all))):
            if failure := self._next_failure.get(following) if following.kind in OF_JOB else following:
                self._next_failure[clue] = failure
        self._clues = [clue for clue in self._all if not self._was_survived(clue)]
        self._proven_hosts = cache(self._prove_hosts)

    def judge(self) -> OutputBlame:
        return replace(self._find_cause(), timed_out=bool(self._of([LineKind.TIMEOUT])))

    def _find_cause(self) -> OutputBlame:
        job = self._job_cause()
        # A line that the job's own failure explains, or that came too late to have caused it, decides nothing.
        clues = [clue for clue in self._of(OF_SYSTEM) if not (job and self._outranks(job, clue))]
        if answer := self._blame_system(clues):
            return answer
        if job:
            return self._answer(Culprit.JOB, job, job.rule.says, suspects=self._hosts_of(self._of(OF_NODE)))
        return self._blame_silent_host() or self._unknown()

    def _of(self, kinds: Iterable[LineKind]) -> list[Clue]:
        return [clue for clue in self._clues if clue.kind in kinds]

    def _was_survived(self, clue: Clue) -> bool:
        """Whether the job went on after this line."""

        def steps_until(kinds: Iterable[LineKind]) -> int:
            return max((self._last_of[kind].steps - clue.steps for kind in kinds if kind in self._last_of), default=0)

        if clue.kind in CAUSES and (clue.uncaught or not clue.rule.survivable):
            return steps_until(CAUSES - {clue.kind}) >= WENT_ON
        if steps_until(CAUSES - {clue.kind}) > 0:
            return True
        if clue.kind in OF_JOB:
            failure = self._next_failure.get(clue)
            if failure and failure.steps > clue.steps and failure.kind not in (LineKind.VICTIM, LineKind.EXIT):
                return True
            # Buffered output may follow the traceback that ended a program.
            return steps_until(set(LineKind) - {LineKind.EXIT}) >= WENT_ON or (
                self._steps - clue.steps >= WENT_ON and LineKind.EXIT not in self._last_of
            )
        return self._steps - clue.steps >= WENT_ON - clue.recovered

    def _job_cause(self) -> Clue | None:
        first_troubles: dict[object, Clue] = {}
        stopped = broken = False
        for clue in self._clues:
            process = clue.origin._replace(host="", local_rank=None)
            if clue.kind is LineKind.EXCEPTION:
                trouble = first_troubles.get(process)
                follows = trouble and (clue.chained or trouble.kind in (LineKind.TIMEOUT, LineKind.UNCLEAR))
                vague = broken and "RuntimeError" in clue.line  # libraries report a lost peer in endless ways
                if not (follows or vague or (stopped and not clue.uncaught)):
                    return clue
            elif clue.kind in OF_JOB:
                return clue
            elif clue.kind in _ENDINGS:
                stopped |= clue.kind is not LineKind.EXIT
            else:
                first_troubles.setdefault(process, clue)
                broken |= clue.kind in (LineKind.TIMEOUT, LineKind.UNCLEAR, LineKind.SILENT, LineKind.KILLED)
        return None

    def _outranks(self, job: Clue, clue: Clue) -> bool:
        """Whether the job's own failure came first, or the other line did no harm before it."""
        hosts = self._candidates(clue)
        same_host = bool(hosts) and hosts == self._candidates(job)
        if clue.number < job.number:
            if not clue.rule.survivable or clue.uncaught or clue.kind is LineKind.STORAGE:
                return False
            harmed = any(clue.number < victim.number < job.number for victim in self._of(_WAITING))
            return not harmed and not (same_host and clue.kind is LineKind.DRIVER and not job.uncaught)
        if clue.kind is LineKind.GPU and (same_host or job.kind is LineKind.MEMORY):
            return False  # A broken GPU causes all sorts of errors before it is seen to be broken.
        between = (other for other in self._of(_WAITING | _ENDINGS) if job.number < other.number < clue.number)
        return job.uncaught or job.kind is LineKind.JOB or any(between)

    def _blame_system(self, clues: Sequence[Clue]) -> OutputBlame | None:
        answers = {}
        for kind in (LineKind.GPU, LineKind.DOWN, LineKind.DRIVER, LineKind.NVLINK, LineKind.LINK, LineKind.STORAGE):
            if of_kind := [clue for clue in clues if clue.kind is kind]:
                judge = self._blame_storage if kind is LineKind.STORAGE else self._blame_hosts
                answers[kind] = judge(of_kind)
        if not answers:
            return None
        kind, best = next(iter(answers.items()))
        for other in (answers.get(LineKind.LINK), answers.get(LineKind.STORAGE)):
            # A node that loses its switch or its file system may then be reported as failed.
            if other and other.culprit is Culprit.SHARED and kind is not LineKind.GPU:
                earlier = (other.line_number or 0) < (best.line_number or 0)
                best = other if earlier or best.culprit is Culprit.UNKNOWN else best
        if best.culprit is Culprit.UNKNOWN and (down := answers.get(LineKind.DOWN)):
            return down
        return best

    def _blame_hosts(self, clues: Sequence[Clue]) -> OutputBlame:
        kind, says = clues[0].kind, clues[0].rule.says
        placed = [(clue, proven) for clue in clues if (proven := self._proven_hosts(clue))]
        hosts = list(dict.fromkeys(host for _, each in placed for host in each))
        if not hosts:
            if kind is not LineKind.GPU and self._spans_hosts(clues):
                return self._answer(Culprit.SHARED, clues[0], f"on several hosts, {says}")
            suspects = self._hosts_of(clues) or ([] if kind is LineKind.DOWN else list(self._layout.failed))
            where = "a host of this job" if self._allocation else "the host"
            return self._answer(Culprit.UNKNOWN, clues[0], f"{says}, but no line names {where}", suspects=suspects)
        proof = placed[0][0]
        limit = MAX_AT_FAULT
        unaffected = len(self._allocation or self._layout.hosts) - len(hosts)
        if kind in (LineKind.NVLINK, LineKind.LINK) or (kind is LineKind.DRIVER and unaffected < len(hosts)):
            limit = 1
        if len(hosts) > limit:
            return self._answer(Culprit.SHARED, proof, f"on {len(hosts)} hosts, {says}", suspects=hosts)
        if kind is not LineKind.GPU and self._spans_hosts(clues) and len(hosts) == 1:
            return self._answer(Culprit.UNKNOWN, proof, f"{says}, perhaps on several hosts", suspects=hosts)
        waited = any(clue.number > proof.number for clue in self._of([LineKind.TIMEOUT]))
        if all(clue.rule.needs_waiters for clue, _ in placed) and not (waited and unaffected):
            return self._answer(Culprit.UNKNOWN, proof, f"{says}, which a container can cause too", suspects=hosts)
        return self._answer(Culprit.NODE, proof, proof.rule.says, hosts, self._hosts_of(self._of(OF_NODE)))

    def _blame_silent_host(self) -> OutputBlame | None:
        clues = [clue for clue in self._of([LineKind.SILENT]) if self._candidates(clue)]
        if len(hosts := set(self._hosts_of(clues))) != 1 or len({clue.rule for clue in clues}) < 2:
            return None
        reason = "the launcher lost it, and ssh can't reach it"
        return self._answer(Culprit.NODE, clues[0], reason, [self._spelled(hosts.pop())])

    def _blame_storage(self, clues: Sequence[Clue]) -> OutputBlame:
        says = clues[0].rule.says
        for mount in dict.fromkeys(clue.mount for clue in clues if clue.mount not in _LOCAL_MOUNTS):
            same = [clue for clue in clues if clue.mount in (mount, "")]
            if len({host for clue in same for host in self._proven_hosts(clue)}) > 1 or self._spans_hosts(same):
                return self._answer(Culprit.SHARED, same[0], f"on several hosts, {says}" + (mount and f": {mount}"))
        reason = f"{says}, and the output does not show whether other hosts lost it too"
        return self._answer(Culprit.UNKNOWN, clues[0], reason, suspects=self._hosts_of(clues))

    def _spans_hosts(self, clues: Sequence[Clue]) -> bool:
        """Whether some lines have no host, and their labels, tasks or ranks show that they are not all on one."""
        if all(map(self._proven_hosts, clues)):
            return False
        if sum(map(self._layout.resembles_host, {clue.origin.word for clue in clues})) > 1:
            return True
        proven = tuple(host.lower() for clue in clues for host in map(short_name, self._proven_hosts(clue)))
        spliced = (short_name(clue.origin.spliced).lower() for clue in clues if clue.origin.spliced)
        if proven and not all(name.endswith(proven) for name in spliced):
            return True
        tasks = {clue.origin.task for clue in clues if clue.origin.task is not None}
        ranks = {rank for clue in clues for rank in (clue.origin.rank, clue.origin.mpi_rank) if rank is not None}
        apart = any(each and max(each) - min(each) >= MAX_RANKS_ON_HOST for each in (tasks, ranks))
        return apart or (len(tasks) > 1 and (self._layout.launcher or clues[0].kind is LineKind.STORAGE))

    def _candidates(self, clue: Clue) -> tuple[str, ...]:
        if clue.named or clue.kind is LineKind.DOWN:
            return tuple(host for host in clue.named if self._layout.may_name(host))
        if clue.kind is LineKind.SILENT:
            return ()
        printer = () if clue.relayed else self._layout.candidates(clue.origin)
        return printer or self._layout.hosts_among(clue.words)

    def _prove_hosts(self, clue: Clue) -> tuple[str, ...]:
        hosts = self._candidates(clue)
        if hosts or clue.kind is LineKind.DOWN:
            return tuple(map(self._spelled, hosts)) if len(hosts) == 1 or clue.kind is LineKind.DOWN else ()
        return self._only_host(clue) or self._host_that_ended_alone(clue)

    def _host_that_ended_alone(self, clue: Clue) -> tuple[str, ...]:
        """For an exception with no label: the one host that ended next, while others waited until they timed out."""
        unlabelled = clue.origin._replace(local_rank=None) == Origin() and not clue.relayed
        raised = "Error: " in clue.line and "Warning" not in clue.line
        if clue.kind not in (LineKind.GPU, LineKind.DRIVER) or not (unlabelled and raised) or clue.failed_hosts:
            return ()
        for other in self._all:
            if other.kind is LineKind.TIMEOUT and other.number > clue.number and other.failed_hosts == 1:
                host = next(iter(self._layout.failed))
                waiter_differs = host not in self._candidates(other)
                return (self._spelled(host),) if waiter_differs and self._layout.may_name(host) else ()
            if other.rule is not clue.rule and (other.kind is not LineKind.EXIT or "Terminated" in other.line):
                break  # The host may have ended for this other reason.
        return ()

    def _only_host(self, clue: Clue) -> tuple[str, ...]:
        """The host of a job that shows no sign of having another."""
        origin, layout = clue.origin, self._layout
        if origin.host or origin.spliced:
            return ()
        if len(self._allocation) == 1:
            return tuple(self._allocation.values())
        if origin.word not in _NO_LABEL:  # it may be pdsh's label of another host
            return ()
        numbered = any(number for number in (origin.task, origin.rank, origin.mpi_rank))
        if numbered or clue.relayed or self._allocation or len(layout.hosts) != 1 or _WAITING & self._last_of.keys():
            return ()
        return layout.candidates(origin._replace(host=next(iter(layout.failed)))) if layout.failed else ()

    def _hosts_of(self, clues: Iterable[Clue]) -> list[str]:
        return [host for clue in clues for host in self._candidates(clue)]

    def _unknown(self) -> OutputBlame:
        telling = self._of({LineKind.KILLED, LineKind.STOP, LineKind.CANCEL} | _WAITING)
        if not (clues := self._of([LineKind.UNCLEAR, LineKind.SILENT]) or telling or self._clues):
            return OutputBlame(node="", culprit=Culprit.UNKNOWN, reason="no line shows a failure")
        first = clues[0]
        if first.kind in (LineKind.UNCLEAR, LineKind.SILENT, LineKind.KILLED):
            suspects = self._hosts_of(clue for clue in clues if clue.rule is first.rule)
        else:
            peers = Counter(host for clue in clues if clue.peer for host in self._layout.host_at(clue.peer))
            suspects = [host for host, _ in peers.most_common()]
            suspects += self._hosts_of(clue for clue in clues if clue.peer and clue.kind is LineKind.TIMEOUT)
        suspects += self._hosts_of(clue for clue in self._all if clue.kind in OF_NODE)
        says = "an exception followed an earlier failure" if first.kind is LineKind.EXCEPTION else first.rule.says
        return self._answer(Culprit.UNKNOWN, first, says, suspects=suspects)

    def _spelled(self, host: str) -> str:
        return self._allocation.get(host.lower(), host)

    def _answer(
        self, culprit: Culprit, clue: Clue, reason: str, nodes: Sequence[str] = (), suspects: Iterable[str] = ()
    ) -> OutputBlame:
        allowed = (self._spelled(host) for host in suspects if self._layout.may_name(short_name(host)))
        others = tuple(host for host in dict.fromkeys(allowed) if host not in nodes)
        return OutputBlame(
            node=nodes[0] if nodes else "",
            culprit=culprit,
            reason=one_line(reason),
            nodes=tuple(nodes),
            suspects=others if len(others) <= MAX_SUSPECTS else (),
            line=one_line(clue.line),
            line_number=clue.number,
            rank=clue.origin.mpi_rank if clue.origin.rank is None else clue.origin.rank,
        )

"""Works out from a node's events what its agent would say of a past job. The hub has only those."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from nodevet.api.fleet import SILENT, NodeStatus
from nodevet.jobs.past.question import (
    NOT_THE_JOB,
    NOTICING,
    SECOND,
    AnswerSource,
    NodeAnswer,
    RunQuestion,
    answer_question,
)
from nodevet.model import (
    AGENT,
    Blame,
    Culprit,
    Event,
    EventType,
    Fault,
    Scope,
    Severity,
    Spell,
    Subject,
    Verdict,
    format_utc,
)
from nodevet.policy.admission import affects, subjects_of
from nodevet.policy.blame import LONGEST_DELAY, REBOOT, describe

_ENDS = (EventType.CLEARED, EventType.RETIRED)
_MOMENTS = (EventType.JOB_ERROR, EventType.ACTION)  # such as Xid 94, and a line that maintenance explains
_MAINTENANCE = ("maintenance", "maintenance-end")
_ALWAYS = datetime.fromisoformat("1970-01-01T00:00Z")
_UNTIL_SILENT = timedelta(minutes=2)  # the hub misses a node only after `silent_after`
_AFTER_BOOT = timedelta(minutes=15)  # the `boot` event is from the agent's start, which a slow boot puts off


class NodeHistory:
    """A node's latest verdict, and its events from the oldest on."""

    def __init__(self, verdict: Verdict, events: Sequence[Event]) -> None:
        self._verdict = verdict
        self._events = events
        self._spells = list(self._replay())

    def answer(self, node: str, source: AnswerSource, question: RunQuestion) -> NodeAnswer:
        subjects = subjects_of(self._verdict, question.gpus.get(node))
        answer = answer_question(node, source, question, self._events, partial(self._blame, subjects=subjects))
        if not answer.faults and (absence := self._find_absence(question)):
            return NodeAnswer(node=node, source=source, reason=absence, suspect=True)
        return answer

    def _replay(self) -> Iterator[tuple[Spell, bool]]:
        """Each spell, and whether it is sure enough to be blamed. A silenced fault is only a reason for doubt."""
        standing: dict[tuple[str, str, str], tuple[Spell, bool] | None] = {}
        for event in self._events:
            key = event.check, event.subject, event.code
            if event.type in _MOMENTS and event.culprit not in (None, Culprit.JOB):
                yield _to_spell(event, event.time, event.time), event.culprit in NOT_THE_JOB
            elif event.code == "boot" and event.type is EventType.ACTION:
                reboot = replace(event, check=AGENT, subject=Subject.NODE, code=REBOOT, message="the node rebooted")
                yield _to_spell(reboot, event.time, event.time), True
            elif event.type in (EventType.OPENED, EventType.CHANGED, *_ENDS):
                critical, before = event.severity is Severity.CRITICAL, standing.get(key)
                if key not in standing and critical and event.type in _ENDS:  # it is older than the history
                    older = replace(event, message=f"{event.code} on {event.subject}")
                    before = _to_spell(older, min(self._events[0].time, event.time)), not event.silenced
                stands = critical and event.type not in _ENDS
                if before and stands and before[1] is not event.silenced:
                    continue
                if before:
                    yield replace(before[0], until=event.time), before[1]
                standing[key] = (_to_spell(event, event.time), not event.silenced) if stands else None
        for fault in self._verdict.faults:  # these also have the time at which a fault began, and not when it counted
            if fault.severity is Severity.CRITICAL:
                known = standing.pop((fault.check, fault.subject, fault.code), None)
                since = min(fault.since + SECOND, known[0].since) if known else fault.since + SECOND
                yield _to_spell(fault, since), not fault.silenced
        yield from filter(None, standing.values())

    def _blame(self, since: datetime, until: datetime, subjects: Collection[str] | None) -> Blame:
        node, recent = self._verdict.node, until - LONGEST_DELAY
        overlapping = [
            (spell, sure)
            for spell, sure in sorted(self._spells, key=lambda each: (each[0].shared, each[0].secondary, each[0].since))
            if spell.since <= until and (not spell.until or spell.until > since) and affects(spell, subjects)
        ]
        lately = [(spell, sure) for spell, sure in overlapping if not spell.until or spell.until >= recent]
        if faults := tuple(spell for spell, sure in lately if sure):
            culprit = Culprit.SHARED if faults[0].shared else Culprit.NODE
            return Blame(node=node, culprit=culprit, reason=describe(faults[0]), faults=faults)
        doubt = f"a silenced or doubtful fault overlapped it: {describe(lately[0][0])}" if lately else None
        if doubt := doubt or self._find_gap(since, until):
            return Blame(node=node, culprit=Culprit.UNKNOWN, reason=doubt)
        if overlapping:
            reason = f"a fault ended too long before the job did to be blamed: {describe(overlapping[-1][0])}"
            return Blame(node=node, culprit=Culprit.JOB, reason=reason)
        return Blame(node=node, culprit=Culprit.JOB, reason=f"no critical fault of {node} overlapped it")

    def _find_gap(self, since: datetime, until: datetime) -> str | None:
        """Why a fault that ended the job may be missing from the events."""
        steady = [self._verdict.since] if isinstance(self._verdict, NodeStatus) else []
        if (began := min([*steady, *(event.time for event in self._events[:1])], default=None)) is None:
            return "it has no history"
        if since < began:
            return f"the hub's record of it begins at {format_utc(began)}"
        previous, in_maintenance, recent = _ALWAYS, False, max(since, until - LONGEST_DELAY)
        for event in self._events:
            if event.type is EventType.GAP and previous <= until and event.time >= since:
                return "some of its events of that time were lost"
            if event.type is EventType.ACTION and event.code in _MAINTENANCE and event.time <= until:
                in_maintenance = event.code == "maintenance" or event.time > recent
            previous = event.time if event.id else previous
        return "it was in maintenance, and most checks did not run" if in_maintenance else None

    def _find_absence(self, question: RunQuestion) -> str | None:
        """Whether the node may have died under the job. One that was only cut off sends its events later."""
        actions = [event for event in self._events if event.type is EventType.ACTION]
        if any(question.is_recorded_by(each) and each.time >= question.end - NOTICING for each in self._events):
            return None  # it outlived the job
        for place, event in enumerate(actions):
            if event.code == SILENT and event.time <= question.end + _UNTIL_SILENT:
                heard = next((each.time for each in actions[place:] if each.code == "heard"), None)
                if not heard:
                    return f"it has been silent since {format_utc(event.time)}"
                last = heard + SECOND * 5  # an agent connects as it starts
                restarted = any(each.code == "started" and event.time <= each.time <= last for each in actions)
                if restarted and heard >= max(question.since, question.end - LONGEST_DELAY):
                    return f"its agent was away from {format_utc(event.time)} until {format_utc(heard)}"
            if event.code == "boot" and question.end < event.time <= question.end + _AFTER_BOOT:
                return f"it came back from a reboot at {format_utc(event.time)}, and has no record of the job's end"
        status = self._verdict
        if isinstance(status, NodeStatus) and status.state == SILENT and status.since <= question.end + _UNTIL_SILENT:
            return f"it has been silent since {format_utc(status.since)}"
        return None


def _to_spell(of: Event | Fault, since: datetime, until: datetime | None = None) -> Spell:
    scope = of.scope or (Scope.DEVICE if Subject.abilities(of.subject).allocatable else Scope.NODE)
    return Spell(
        check=of.check,
        subject=of.subject,
        code=of.code,
        scope=scope,
        message=of.message,
        shared=of.shared or (isinstance(of, Event) and of.culprit is Culprit.SHARED),
        secondary=isinstance(of, Fault) and of.secondary,
        observed=of.observed,
        since=since,
        until=until,
    )

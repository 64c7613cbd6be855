"""The working copy of the record, which turns each change of a fault into an event."""

from typing import Any

from msgspec.structs import asdict, replace

from nodevet.model import AGENT, Event, EventType, Fault
from nodevet.policy.effect import Effect, effect_of, effects, is_in_view
from nodevet.policy.gaps import update_gaps
from nodevet.policy.plan import Plan
from nodevet.policy.record import Cap, CapStage, Now, Record, RecordChange, TrackedFault
from nodevet.policy.spells import update_spells

_MUTABLE_FIELDS = [name for name, value in asdict(Record()).items() if isinstance(value, dict)]
_EVENT_FIELDS = ("check", "subject", "code", "severity", "scope", "remedy", "shared", "observed", "silenced", "capped")


class RecordDraft:
    """A copy of a record that one policy function changes, and the events of those changes."""

    def __init__(self, record: Record, plan: Plan, now: Now) -> None:
        self.record = replace(record, **{name: getattr(record, name).copy() for name in _MUTABLE_FIELDS})
        self.plan = plan
        self.now = now
        self.events: list[Event] = []
        self.full_classes: set[object] = set()  # the classes of fault that are known to be at their limit

    def faults(self) -> list[TrackedFault]:
        return list(self.record.faults.values())

    def effect_of(self, tracked: TrackedFault) -> Effect:
        return effect_of(self.record, self.plan, tracked)

    def effects(self) -> list[tuple[TrackedFault, Effect]]:
        return effects(self.record, self.plan)

    def put_fault(self, tracked: TrackedFault, why: str = "", by: str = AGENT) -> None:
        """Stores a fault. There is an event if it now does something else, or if `why` is given."""
        before = self._counting_fault(self.record.faults.get(tracked.key))
        self.record.faults[tracked.key] = tracked
        if not (after := self._counting_fault(tracked)):
            return
        if not before:
            self.add_fault_event(EventType.OPENED, after, why or after.message, by)
        elif why or has_changed(before, after) or before.stops_work != after.stops_work:
            self.add_fault_event(EventType.CHANGED, after, why or after.message, by, before)

    def drop_fault(self, tracked: TrackedFault, why: str, by: str = AGENT) -> None:
        self.full_classes.clear()
        if before := self._counting_fault(self.record.faults.pop(tracked.key)):
            self.add_fault_event(EventType.CLEARED, before, why, by)

    def add_fault_event(
        self, kind: EventType, fault: Fault, message: str, by: str = AGENT, before: Fault | None = None
    ) -> None:
        was = before.severity if before and before.severity is not fault.severity else None
        self.add_event(kind, message, by=by, was=was, **{name: getattr(fault, name) for name in _EVENT_FIELDS})

    def add_event(self, kind: EventType, message: str, **details: Any) -> None:
        self.events.append(Event(time=self.now.time, type=kind, message=message, **details))

    def add_action(self, message: str, *, code: str, **details: Any) -> None:
        self.add_event(EventType.ACTION, message, code=code, **details)

    def stopping_faults(self) -> list[Fault]:
        """The faults that stop work, or would without the hub's cap."""
        faults = (effect.fault for _, effect in self.effects() if effect.counts)
        return [f for f in faults if (f.stops_work or f.capped) and is_in_view(f, self.record, self.plan)]

    def lift_cap(self, why: str) -> None:
        if self.record.cap.stage is CapStage.CAPPED:
            self.add_action(f"no longer kept in service: {why}", code="uncapped")
        self.record.cap = Cap(self.record.cap.patience, CapStage.OUT)

    def finish(self) -> RecordChange:
        record, now = self.record, self.now
        if record.cap.patience:
            self._follow_cap()
        record.began = record.began or now.time
        update_spells(record, self.plan, now)
        update_gaps(record, self.plan, now)
        if self.events or record.watched_until is None:  # at no other time, so that an idle agent writes nothing
            record.watched_until = now.clock
        return RecordChange(record, self.events)

    def _follow_cap(self) -> None:
        """Makes a node ask before its first fault takes it out. One that is out for another reason needs no cap."""
        cap, faults = self.record.cap, self.stopping_faults()
        if not self.plan.has_hub:
            self.lift_cap("the node has no hub any more")
            self.record.cap = Cap()
        elif other := next((fault for fault in faults if not fault.cappable), None):
            self.lift_cap(f"{other.code} is never capped")
        elif self.plan.waits and not faults:
            self.record.cap = Cap(cap.patience)
        elif self.plan.waits and cap.stage is CapStage.NO_FAULT:
            self.record.cap = Cap(cap.patience, CapStage.ASKING)

    def _counting_fault(self, tracked: TrackedFault | None) -> Fault | None:
        effect = self.effect_of(tracked) if tracked else None
        return effect.fault if effect and effect.counts else None


def has_changed(before: Fault, after: Fault) -> bool:
    """Whether a fault has changed enough for an event."""
    return (before.severity, before.remedy, before.clears_on) != (after.severity, after.remedy, after.clears_on)

"""Keeps the spans of time in which a fault could have gone unseen, so that the node is not cleared of blame for them.

An idle agent writes nothing, so it can't say when it died. It is known to have watched only until its last write.
"""

from collections import Counter
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodevet.model import Outcome
from nodevet.policy.plan import Plan
from nodevet.policy.record import Gap, GapCause, Now, Record

MAX_GAPS = 100  # that have ended
RESTART = 60.0  # seconds; an agent that is back by then has missed two polls at most, and reads the log that it missed


def mark_watching(record: Record, now: Now, *, stopping: bool = False) -> Record:
    """The record, knowing that the agent has watched until now. It is only for a record that is written anyway."""
    if record.boot_id != now.boot_id or record.watched_until is None:
        return record
    return replace(record, watched_until=now.clock, stopped=stopping)


def with_absence(record: Record, now: Now) -> Record:
    """The record, knowing for how long an agent that starts has been away in this boot."""
    if record.boot_id == now.boot_id and record.watched_until is not None:
        away = now.clock - record.watched_until
        record = mark_watching(record, now)
        if away > RESTART:
            # By the clock that the record was written with: if that was set since, the gap moves with the rest.
            until = record.epoch + timedelta(seconds=now.clock) if record.epoch else now.time
            _add(record, Gap(GapCause.AGENT_AWAY, until - timedelta(seconds=away), until, now.boot_id))
    return record


def add_reboot(record: Record, now: Now) -> None:
    """Notes the time from the last sign of the earlier boot to now. The record must still be that boot's."""
    booted = now.time - timedelta(seconds=now.uptime)
    last = booted
    if record.epoch and record.watched_until is not None:
        last = record.epoch + timedelta(seconds=record.watched_until)
    for gap in record.open_gaps.values():
        _add(record, replace(gap, until=last))
    record.open_gaps = {}
    gap = Gap(GapCause.REBOOT, last, now.time, now.boot_id, booted=booted, stopped=record.stopped)
    _add(record, gap)
    record.stopped = False


def add_forgotten(record: Record, until: datetime, boot_id: str) -> None:
    """Notes that not all is remembered of the time before `until`."""
    old = next((gap for gap in record.gaps if gap.cause is GapCause.FORGOTTEN), None)
    if not (old and old.until and old.until >= until):
        new = Gap(GapCause.FORGOTTEN, min(record.began or until, until), until, boot_id)
        record.gaps = (new, *(gap for gap in record.gaps if gap is not old))


def update_gaps(record: Record, plan: Plan, now: Now) -> None:
    """Opens and ends the gaps of maintenance, and of each quick check that can't tell."""
    wanted = {
        name: GapCause.CHECK_UNKNOWN
        for name, result in record.results.items()
        if result.summary.outcome is Outcome.UNKNOWN and name not in record.silences and not plan.checks[name].deep
    }
    if record.maintenance:
        wanted[""] = GapCause.MAINTENANCE
    for name in record.open_gaps.keys() - wanted.keys():
        _add(record, replace(record.open_gaps.pop(name), until=now.time))
    for name in wanted.keys() - record.open_gaps.keys():
        record.open_gaps[name] = Gap(wanted[name], now.time, None, now.boot_id, check=name)


def move_gaps(record: Record, boot_id: str, step: timedelta) -> None:
    """Moves this boot's times when the wall clock is set."""

    def moved(gap: Gap) -> Gap:
        if gap.boot_id != boot_id:
            return gap
        since = gap.since if gap.cause in (GapCause.REBOOT, GapCause.FORGOTTEN) else gap.since + step
        return replace(gap, since=since, until=gap.until and gap.until + step, booted=gap.booted and gap.booted + step)

    record.gaps = tuple(map(moved, record.gaps))
    record.open_gaps = {name: moved(gap) for name, gap in record.open_gaps.items()}


def _add(record: Record, gap: Gap) -> None:
    """Past the limit, the oldest gap of the commonest cause goes."""
    record.gaps = (*record.gaps, gap)
    if len(record.gaps) > MAX_GAPS:
        cause = Counter(each.cause for each in record.gaps).most_common(1)[0][0]
        oldest = next(each for each in record.gaps if each.cause is cause)
        record.gaps = tuple(each for each in record.gaps if each is not oldest)
        add_forgotten(record, oldest.until or oldest.since, oldest.boot_id)

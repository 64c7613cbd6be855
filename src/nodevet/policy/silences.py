"""An operator's silences: of a whole check, or of only its faults with one code or subject."""

import re
from datetime import datetime

from nodevet.config import suggest
from nodevet.errors import BadInput
from nodevet.model import Silence, Subject, as_code, format_utc
from nodevet.policy import lifecycle
from nodevet.policy.operator import resolve_slot
from nodevet.policy.plan import Plan
from nodevet.policy.record import Now, Record, RecordChange

MAX_FAULT_SILENCES = 200


def silence(
    record: Record,
    plan: Plan,
    now: Now,
    check: str,
    until: datetime,
    by: str,
    reason: str = "",
    code: str = "",
    subject: str = "",
) -> RecordChange:
    """Silences a check, or only its faults with this `code` and `subject`: they are shown, but stop no work.

    A time in the past ends that silence. With no `code` or `subject`, it ends all silences of the check.
    """
    draft = lifecycle.start_draft(record, plan, now)
    record = draft.record
    known = {*plan.checks, *(each.check for each in record.all_silences)}
    known.update(name for tracked in draft.faults() for name in tracked.findings)
    if check not in known:
        raise BadInput(f"no check is named {check!r}; {suggest(check, known)}")
    new = Silence(check, until, by, reason, _read_code(code), _read_subject(subject, record))
    why = f": {reason}" if reason else ""
    if until > now.time:
        record.put_silence(new)
        if len(record.fault_silences) > MAX_FAULT_SILENCES:
            raise BadInput(f"{MAX_FAULT_SILENCES} silences of a code or a subject are the limit; end some first")
        draft.add_action(f"silenced {new.what} until {format_utc(until)}{why}", check=check, code="silence", by=by)
    else:
        for old in record.all_silences:
            if old.key == new.key or (old.check == check and new.is_whole):
                record.drop_silence(old)
                draft.add_action(f"ended the silence of {old.what}{why}", check=check, code="unsilence", by=by)
    lifecycle.end_pending_if_ready(draft)
    return draft.finish()


def _read_code(text: str) -> str:
    if text and not re.fullmatch(r"\s*[A-Za-z0-9.][\w. -]{0,63}\s*", text, re.ASCII):
        raise BadInput(f"{text[:80]!r} is not a code; write one as nodevet status shows it, such as xid-119")
    return as_code(text).replace("_", "-")


def _read_subject(text: str, record: Record) -> str:
    subject = resolve_slot(Subject.parse(text), record)
    if text and not (subject == Subject.NODE or ":" in subject or subject in _subjects(record)):
        raise BadInput(f"{text[:80]!r} is not a subject; write one as nodevet status shows it, such as gpu:0000:3b:00")
    return subject


def _subjects(record: Record) -> set[str]:
    covered = (subject for subjects in record.covers.values() for subject in subjects)
    return {*covered, *(tracked.subject for tracked in record.faults.values())}

"""An operator's silences: of a whole check, or of only its faults with one code or subject."""

import re
from datetime import datetime

from nodevet.config import suggest
from nodevet.errors import BadInput
from nodevet.model import Silence, Subject, as_code, format_utc
from nodevet.model.subjects import PCI_ADDRESS
from nodevet.policy import lifecycle
from nodevet.policy.effect import options_of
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
    code = _read_code(code, options_of(record, check).kind)
    new = Silence(check, until, by, reason, code, _read_subject(subject, record))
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


def _read_code(text: str, kind: str) -> str:
    if text and not re.fullmatch(r"\s*[\w.][\w. -]{0,63}\s*", text, re.ASCII):
        raise BadInput(f"{text[:80]!r} is not a code; write one as nodevet status shows it, such as xid-119")
    code = as_code(text).replace("_", "-")
    xid = re.fullmatch(r"(s?xid)?(\d+)", code) if kind in ("kernel_log", "gpu") else None
    return f"{xid[1] or 'xid'}-{xid[2]}" if xid else code


def _read_subject(text: str, record: Record) -> str:
    """A subject that the node has not seen yet must look like one, or the silence would never match."""
    subject, known = resolve_slot(Subject.parse(text), record), _subjects(record)
    if not text or subject in known:
        return subject
    kind, colon, name = subject.partition(":")
    if kind.lower() in ("mount", "file") and name:
        name = name.rstrip("/") or "/"  # the shell completes a folder with a slash
    if (usual := f"{kind.lower()}{colon}{name}") in known:
        return usual
    is_bare_device = PCI_ADDRESS.fullmatch(subject.lower()) or re.fullmatch(r"\w+_\d+", kind)  # as in mlx5_0:1
    if not name or "*" in name or is_bare_device:
        raise BadInput(f"{text[:80]!r} is not a subject; write one as nodevet status shows it, such as gpu:0000:3b:00")
    return f"{kind}:{name}"


def _subjects(record: Record) -> set[str]:
    covered = (subject for subjects in record.covers.values() for subject in subjects)
    silenced = (each.subject for each in record.fault_silences if each.subject)
    return {Subject.NODE, *covered, *silenced, *(tracked.subject for tracked in record.faults.values())}

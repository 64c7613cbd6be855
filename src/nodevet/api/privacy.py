"""What a user who is no operator may see: the node's state and their own jobs, but no notes or configuration."""

import re
from typing import TypeVar

from msgspec.structs import replace

from nodevet.model import AGENT, Event, EventType, JobCount, JobCountState, Subject, Verdict

HIDDEN = "only operators may read this"
# The actions whose messages hold nothing but our own words. Any other may name a job, or quote the configuration.
_PUBLIC_ACTIONS = {
    *("started", "boot", "first-pass", "maintenance-end", "reloaded", "renamed", "restored", "repair", "hold-end"),
    *("heard", "silent", "permit", "permit-ended", "incident", "incident-closed", "history-lost", "leased"),
    *("gpu-returned", "fault-effect", "no-faults"),
    *("capped", "uncapped"),
}
# In these an operator's note follows a colon.
_WITH_A_NOTE = {
    *("silence", "unsilence", "maintenance", "hold", "fleet-silence", "fleet-clear", "fleet-maintenance"),
    *("fleet-test", "paused", "resumed", "forgotten", "incident-agreed"),
}
_OF_NHC = re.compile(r"nhc\.|.*\.(cmd_(output|status)|dmi_|file_|fs_|hw_|net_|nvsmi_|ps_)")
_WITHOUT_ARGUMENTS = re.compile(r".*\.(\w+-[0-9a-f]{8}|(?!ps_)\w+|no-checks|unused-lines)")
AnyEvent = TypeVar("AnyEvent", bound=Event)


def public_verdict(verdict: Verdict) -> Verdict:
    """The verdict without evidence, operators' notes, or what the configuration and the repair's commands say."""
    return replace(
        verdict,
        faults=tuple(replace(fault, evidence="") for fault in verdict.faults),
        silences=tuple(replace(silence, reason="") for silence in verdict.silences),
        maintenance=verdict.maintenance and replace(verdict.maintenance, reason=""),
        holds=tuple(replace(hold, reason="") for hold in verdict.holds),
        reload_error=verdict.reload_error and f"the configuration was not applied in full; {HIDDEN}",
        repair=verdict.repair and f"a repair is due or under way; {HIDDEN}",
        jobs=verdict.jobs and public_job_count(verdict.jobs),
    )


def public_job_count(jobs: JobCount) -> JobCount:
    """The count without a scheduler's or a command's error, which may quote the configuration."""
    return replace(jobs, reason=HIDDEN) if jobs.state is JobCountState.UNKNOWN and jobs.counted else jobs


def public_event(event: AnyEvent) -> AnyEvent:
    """The event without an operator's note, or anything else that is not known to be public."""
    if _has_old_nhc_name(event):
        return replace(event, check="nhc", subject=event.subject and Subject.NODE, message=HIDDEN)
    if event.type is EventType.CLEARED and event.by != AGENT:
        return replace(event, message="cleared by an operator")
    if event.type is not EventType.ACTION or event.code in _PUBLIC_ACTIONS:
        return event
    return replace(event, message=event.message.partition(": ")[0] if event.code in _WITH_A_NOTE else HIDDEN)


def _has_old_nhc_name(event: Event) -> bool:
    """nodevet 0.1.0 put a line's arguments into its name, and command lines into its messages. That history stays."""
    of_nhc = _OF_NHC.match(event.check) or ("." in event.check and event.code.startswith("nhc-"))
    return bool(of_nhc) and not _WITHOUT_ARGUMENTS.fullmatch(event.check)


def event_for(user: str, event: AnyEvent) -> AnyEvent | None:
    """The event as this user, such as `uid 1000`, may see it. None if it is about another user's job."""
    # A newer release's event about a job arrives as an action that names a user.
    of_a_job = event.type is EventType.JOB or (event.type is EventType.ACTION and event.user)
    return None if of_a_job and event.user != user else public_event(event)

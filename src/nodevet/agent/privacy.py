"""What a user who is no operator may see: the node's state and their own jobs, but no notes or configuration."""

from msgspec.structs import replace

from nodevet.agent.callers import Caller
from nodevet.model import AGENT, Event, EventType, Verdict

HIDDEN = "only operators may read this"
# The actions whose messages hold nothing but our own words. Any other may name a job, or quote the configuration.
_PUBLIC_ACTIONS = {"started", "boot", "first-pass", "maintenance-end", "reloaded", "renamed", "restored", "repair"}
_WITH_A_NOTE = {"silence", "unsilence", "maintenance"}  # it follows a colon


def public_verdict(verdict: Verdict) -> Verdict:
    """The verdict without evidence, operators' notes, or what the configuration and the repair's commands say."""
    return replace(
        verdict,
        faults=tuple(replace(fault, evidence="") for fault in verdict.faults),
        silences=tuple(replace(silence, reason="") for silence in verdict.silences),
        maintenance=verdict.maintenance and replace(verdict.maintenance, reason=""),
        reload_error=verdict.reload_error and f"the configuration was not applied in full; {HIDDEN}",
        repair=verdict.repair and f"a repair is due or under way; {HIDDEN}",
    )


def public_event(event: Event) -> Event:
    """The event without an operator's note, or anything else that is not known to be public."""
    if event.type is EventType.CLEARED and event.by != AGENT:
        return replace(event, message="cleared by an operator")
    if event.type is not EventType.ACTION or event.code in _PUBLIC_ACTIONS:
        return event
    return replace(event, message=event.message.partition(": ")[0] if event.code in _WITH_A_NOTE else HIDDEN)


def event_for(caller: Caller, event: Event) -> Event | None:
    """The event as this caller may see it. None if it is about another user's job."""
    if caller.operator:
        return event
    foreign = event.type is EventType.JOB and event.user != caller.id.removeprefix("guest ")
    return None if foreign else public_event(event)

"""Breaks nodevet on purpose. Python loads this in the agents, the guards or the hub of a run with `--sabotage`."""

import os
import traceback
from pkgutil import resolve_name


def patch(path, name, make):
    """Replaces an attribute, which must exist, with `make(original)`."""
    owner = resolve_name(path)
    setattr(owner, name, make(getattr(owner, name)))


def sabotage(name):
    from nodevet.model import Granted, Remedy, Severity

    critical = {"severity": Severity.CRITICAL}

    async def no_permit_needed(*_, **__):
        return Granted()

    match name:
        case "trusting":  # a worn GPU is taken back as soon as it stops complaining
            del resolve_name("nodevet.policy.effect:CLEARS_ON_REPAIR")[Remedy.REPLACE]
        case "jumpy":  # a warning stops work
            patch("nodevet.policy.effect", "Fault", lambda fault: lambda **fields: fault(**fields | critical))
        case "blind":  # no fault stops work
            patch("nodevet.policy", "admit", lambda _: lambda *_, **__: Granted())
        case "meddling":  # every drain is ours
            patch("nodevet.schedulers.slurm.drains", "is_ours", lambda _: lambda *_: True)
        case "reckless":
            patch("nodevet.agent.core:Agent", "permit", lambda _: no_permit_needed)
        case "stuttering":  # each event is told twice
            patch("nodevet.agent.journal:Journal", "add", lambda add: lambda self, events: add(self, twice(events)))
        case "hasty":  # the end of one fault ends them all
            patch("nodevet.policy.recovery", "close_fault", with_amnesty)
        case "swamped":  # only the first findings of a storm are read
            patch("nodevet.checks.attempt", "_within_limits", lambda _: lambda findings: findings[:256])
        case "forgetful":  # a change of configuration loses the faults
            patch("nodevet.policy.configuration", "_store_known_checks", with_amnesty)
        case "gullible":  # what an operator has cleared never opens again
            patch("nodevet.policy.draft:RecordDraft", "put_fault", unless_cleared)
        case "pardoning":  # the end of maintenance clears every fault
            patch("nodevet.policy.lifecycle", "end_maintenance", with_amnesty)
        case "unreserved":  # the store keeps no room for a full disk
            patch("nodevet.agent.disk_reserve", "reserve", lambda _: lambda sizes: True)
        case "overzealous":  # observe mode enforces
            patch(
                "nodevet.policy.effect", "Fault", lambda fault: lambda **fields: fault(**fields | {"observed": False})
            )
        case "impatient":  # a hold waits for no job
            patch("nodevet.schedulers.slurm.job_count:SlurmJobCounter", "count", lambda _: count_no_jobs)
        case "stubborn":  # an idle test gives way to no job
            patch("nodevet.agent.holds:HoldKeeper", "make_way", lambda _: do_nothing)
        case "nearsighted":  # the guard of a job on several nodes hears only the first
            gate = "nodevet.jobs.nodes.job_gate:WholeJobGate"
            patch(
                gate, "_combine", lambda combine: lambda self, said: combine(self, dict.fromkeys(said, said[min(said)]))
            )
        case "uncapped":  # the hub lets every node go out
            patch("nodevet.hub.cap", "_give_slots", lambda give: lambda tx, limit, within: give(tx, 1000, within))
        case "heedless":  # the nodes of an incident get permits
            patch("nodevet.hub.incidents", "find_blocking", lambda _: lambda *_: None)
        case _:
            raise ValueError(f"no sabotage is named {name!r}")


def with_amnesty(step):
    def changed(draft, *given):
        step(draft, *given)
        draft.record.faults.clear()

    return changed


def unless_cleared(put_fault):
    def changed(draft, tracked, *given):
        past = draft.record.cleared.get(tracked.key)
        if not (past and past.by_operator):
            put_fault(draft, tracked, *given)

    return changed


async def count_no_jobs(*_):
    return resolve_name("nodevet.model:JobCount").of(0, "jobs in Slurm", kept_out=True)


async def do_nothing(*_):
    pass


def twice(events):
    return [event for event in events for _ in range(2)]


try:
    sabotage(os.environ["CAMPAIGN_SABOTAGE"])
except Exception:  # Python would print one line and carry on, and the campaign would then judge a sound agent
    traceback.print_exc()
    os._exit(70)

"""Breaks the policy on purpose. Python loads this in the agents of a campaign run with `--sabotage`."""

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
            patch("nodevet.policy", "admit", lambda _: lambda *_: Granted())
        case "meddling":  # every drain is ours
            patch("nodevet.schedulers.slurm.drains", "is_ours", lambda _: lambda *_: True)
        case "reckless":
            patch("nodevet.agent.core:Agent", "permit", lambda _: no_permit_needed)
        case "stuttering":  # each event is told twice
            patch("nodevet.agent.journal:Journal", "add", lambda add: lambda self, events: add(self, twice(events)))
        case _:
            raise ValueError(f"no sabotage is named {name!r}")


def twice(events):
    return [event for event in events for _ in range(2)]


try:
    sabotage(os.environ["CAMPAIGN_SABOTAGE"])
except Exception:  # Python would print one line and carry on, and the campaign would then judge a sound agent
    traceback.print_exc()
    os._exit(70)

"""Breaks the policy on purpose. Python loads this in the agents of a campaign run with `--sabotage`."""

import os

from nodevet import policy
from nodevet.agent.core import Agent
from nodevet.agent.journal import Journal
from nodevet.model import Granted, Remedy, Severity
from nodevet.policy import observation, opening, recovery
from nodevet.schedulers.slurm import drains


async def no_permit_needed(*_):
    return ""


match os.environ["CAMPAIGN_SABOTAGE"]:
    case "trusting":  # a worn GPU is taken back as soon as it stops complaining
        del opening.REPAIRS[Remedy.REPLACE]
    case "jumpy":  # a warning stops work
        severity_of = opening.severity_of
        observation.severity_of = recovery.severity_of = lambda *given: severity_of(*given) and Severity.CRITICAL
    case "blind":  # no fault stops work
        policy.admit = lambda *_: Granted()
    case "meddling":  # every drain is ours
        drains.is_ours = lambda *_: True
    case "reckless":
        Agent.permit = no_permit_needed
    case "stuttering":  # each event is told twice
        add = Journal.add
        Journal.add = lambda self, events: add(self, [event for event in events for _ in range(2)])

"""Pure functions of faults, findings and a clock. Each takes a `Record` and gives a new one, with its events."""

from nodevet.policy.lifecycle import advance
from nodevet.policy.observation import Report, observe, wants_retry
from nodevet.policy.operator import clear, report, silence
from nodevet.policy.record import Change, Now, Record
from nodevet.policy.recovery import deep_checks_due
from nodevet.policy.terms import Plan, Terms
from nodevet.policy.verdict import may_start, obstacle, verdict

__all__ = [
    "Change",
    "Now",
    "Plan",
    "Record",
    "Report",
    "Terms",
    "advance",
    "clear",
    "deep_checks_due",
    "may_start",
    "observe",
    "obstacle",
    "report",
    "silence",
    "verdict",
    "wants_retry",
]

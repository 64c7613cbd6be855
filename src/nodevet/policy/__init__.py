"""Pure functions of faults, findings and a clock. Each takes a `Record` and gives a new one, with its events."""

# The names below are this package's interface.
# mypy: implicit-reexport
# ruff: noqa: F401
from nodevet.policy.admission import admit, disruptions, evictions, may_start, obstacles, subjects_of
from nodevet.policy.configuration import match_checks
from nodevet.policy.effect import open_faults
from nodevet.policy.gaps import mark_watching
from nodevet.policy.lifecycle import advance, resume
from nodevet.policy.observation import CheckReport, observe, observe_occurrences, wants_retry
from nodevet.policy.occurrences import next_due
from nodevet.policy.operator import clear, maintain, report
from nodevet.policy.plan import CheckPolicy, Plan
from nodevet.policy.record import Now, Record, RecordChange
from nodevet.policy.recovery import checks_due, reset_wanted
from nodevet.policy.returning import verify
from nodevet.policy.silences import silence
from nodevet.policy.verdict import find_reason_untested, verdict

"""Finds the checks that a gate has asked for, and that have not answered. Such a check is no pass."""

from collections.abc import Iterable

from nodevet.agent.ledger import Ledger
from nodevet.agent.runner import CheckPool
from nodevet.model import Severity


def overdue_checks(pool: CheckPool, ledger: Ledger, names: Iterable[str], asked_at: float) -> list[str]:
    """Those of the checks that have finished no run since `asked_at`, and whose failure would stop work at once.

    A slow check that waits behind its own earlier run is not overdue, if that run has ended meanwhile.
    """
    silenced = {silence.check for silence in ledger.verdict.silences}
    return [
        runner.name
        for runner in map(pool.runners.get, names)
        if runner and runner.busy and runner.finished < asked_at
        if runner.check.severity is Severity.CRITICAL and not runner.check.fail_for
        if not (ledger.plan.observes(runner.name) or runner.name in silenced)
    ]

"""Finds the checks that a gate has asked for, and that have not answered. Such a check is no pass."""

import asyncio
from collections.abc import Iterable

from nodevet.agent.ledger import Ledger
from nodevet.agent.runner import CheckPool, CheckRunner
from nodevet.model import Severity


def overdue_checks(pool: CheckPool, ledger: Ledger, names: Iterable[str], asked_at: float) -> list[str]:
    """Those of the checks that have given no answer since `asked_at`, and whose failure would stop work at once."""
    silenced = {silence.check for silence in ledger.verdict.silences if silence.is_whole}
    took = {result.name: result.duration_ms / 1000 for result in ledger.verdict.checks}
    return [
        runner.name
        for runner in map(pool.runners.get, names)
        if runner and runner.busy and runner.result_from < asked_at  # else it has answered, and only runs again
        if not _is_only_queued(runner, asked_at, took.get(runner.name, 0))
        if runner.check.severity is Severity.CRITICAL and not runner.check.fail_for
        if not (ledger.plan.observes(runner.name) or runner.name in silenced)
    ]


def _is_only_queued(runner: CheckRunner, asked_at: float, took: float) -> bool:
    """Whether an earlier run has ended meanwhile, and the next one is not much slower so far."""
    return runner.finished >= asked_at and asyncio.get_running_loop().time() - runner.finished < 2 * took + 1

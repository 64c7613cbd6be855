"""Runs the tests of the node where it is called, on the job's own devices."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from nodevet.agent import once, settings
from nodevet.agent.runner import select_tests
from nodevet.api.gate import for_this_node
from nodevet.checks.active.base import ActiveTest
from nodevet.jobs.testing.orders import OrderReply, TestAlone
from nodevet.model import ActiveTestReport, Mode, Outcome, Subject, Untested


def load_settings(config: str | None) -> settings.Settings:
    """Raises `BadInput`. `config` may have `%n`."""
    return settings.load(None if config is None else Path(for_this_node(config)), schedulers=None)


def choose_tests(loaded: settings.Settings, names: Sequence[str]) -> list[str]:
    """These tests, or all that there are. Raises `BadInput` for a name that is no test's."""
    return select_tests(loaded.checks, names) if names or any(check.deep for check in loaded.checks.values()) else []


async def run_own_tests(node: str, config: str | None, order: TestAlone) -> OrderReply:
    """The report calls this node `node`, whatever its configuration does. Raises `BadInput`."""
    loaded = load_settings(config)
    chosen = choose_tests(loaded, order.names)
    scripts = [name for name in chosen if order.brief and not isinstance(loaded.checks[name], ActiveTest)]
    if not chosen:
        report = _not_tested("deep", Outcome.SKIP, "no test is configured")
    elif order.scripts_within:
        report = await _run_scripts(loaded, scripts, order.scripts_within)
    elif names := [name for name in chosen if name not in scripts]:
        report = await once.run_tests_once(loaded, names, brief=order.brief, seconds=order.seconds)
    else:
        report = ActiveTestReport()
    renamed = ActiveTestReport(
        nodes=(node,),
        outliers=tuple(replace(each, node=node) for each in report.outliers),
        problems=tuple(replace(each, node=node) for each in report.problems),
        measurements=tuple(replace(each, node=node) for each in report.measurements),
        passed=tuple(replace(each, node=node) for each in report.passed),
        untested=tuple(replace(each, node=node) for each in report.untested),
        notes=report.notes,
    )
    plan = loaded.plan
    known = plan.known_checks
    checks = {name: replace(known[name], mode=Mode.OBSERVE if plan.observes(name) else Mode.ENFORCE) for name in chosen}
    return OrderReply(report=renamed, checks=checks, has_scripts=bool(scripts))


async def _run_scripts(loaded: settings.Settings, names: Sequence[str], within: float) -> ActiveTestReport:
    """Runs tests whose length is not known. Each gets an equal share of the time left, so that none starves another."""
    loop, reports = asyncio.get_running_loop(), list[ActiveTestReport]()
    end = loop.time() + within
    for name in sorted(names, key=lambda name: loaded.checks[name].timeout):
        share = (end - loop.time()) / (len(names) - len(reports))
        try:
            async with asyncio.timeout(share):
                reports.append(await once.run_tests_once(loaded, [name], brief=True))
        except TimeoutError:
            reports.append(_not_tested(name, Outcome.UNKNOWN, "it did not finish in the time that was left"))
    return ActiveTestReport.of_all(reports)


def _not_tested(check: str, outcome: Outcome, reason: str) -> ActiveTestReport:
    gap = Untested(node="", check=check, subject=Subject.NODE, outcome=outcome, reason=reason)
    return ActiveTestReport(untested=(gap,))

"""Runs the tests of the node where it is called, on the job's own devices."""

from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from nodevet.agent import once, settings
from nodevet.agent.runner import select_tests
from nodevet.api.gate import for_this_node
from nodevet.checks.active.base import ActiveTest
from nodevet.jobs.testing.orders import OrderReply
from nodevet.model import ActiveTestReport, Mode, Outcome, Subject, Untested

LEFT_OUT = "a preflight runs only the built-in tests, whose length it knows"


def load_settings(config: str | None) -> settings.Settings:
    """Raises `BadInput`. `config` may have `%n`."""
    return settings.load(None if config is None else Path(for_this_node(config)), schedulers=None)


async def run_own_tests(
    node: str, config: str | None, names: Collection[str] = (), *, brief: bool, seconds: float = 0.0
) -> OrderReply:
    """The report calls this node `node`, whatever its configuration does. Raises `BadInput`."""
    loaded = load_settings(config)
    has_tests = any(check.deep for check in loaded.checks.values())
    chosen = select_tests(loaded.checks, names) if names or has_tests else []
    fit = [name for name in chosen if not brief or isinstance(loaded.checks[name], ActiveTest)]
    report = await once.run_tests_once(loaded, fit, brief=brief, seconds=seconds) if fit else ActiveTestReport()
    reasons = {name: LEFT_OUT for name in chosen if name not in fit} if chosen else {"deep": "no test is configured"}
    left_out = [
        Untested(node=node, check=name, subject=Subject.NODE, outcome=Outcome.SKIP, reason=reason)
        for name, reason in reasons.items()
    ]
    renamed = ActiveTestReport(
        nodes=(node,),
        outliers=tuple(replace(each, node=node) for each in report.outliers),
        problems=tuple(replace(each, node=node) for each in report.problems),
        measurements=tuple(replace(each, node=node) for each in report.measurements),
        passed=tuple(replace(each, node=node) for each in report.passed),
        untested=(*(replace(each, node=node) for each in report.untested), *left_out),
        notes=report.notes,
    )
    plan = loaded.plan
    known = plan.known_checks
    checks = {name: replace(known[name], mode=Mode.OBSERVE if plan.observes(name) else Mode.ENFORCE) for name in chosen}
    return OrderReply(report=renamed, checks=checks)

"""`run --preflight`: brief tests before a job's command, and what they mean for the job."""

import asyncio
import os
import time
from collections.abc import Iterable, Mapping

from nodevet.api.gate import for_this_node
from nodevet.jobs.answers import Obstacle
from nodevet.jobs.gate import say
from nodevet.jobs.nodes.interfaces import MAX_SHOWN, JobNodes, summarize
from nodevet.jobs.nodes.job_gate import SILENT, WholeJobGate
from nodevet.jobs.testing.orders import TestAlone
from nodevet.jobs.testing.own_tests import run_own_tests
from nodevet.jobs.testing.planning import plan_scripts
from nodevet.jobs.testing.rating import NO_NODE, Ratings
from nodevet.jobs.testing.whole import AllocationTest
from nodevet.model import ActiveTestReport, Outcome, Problem, Subject, one_line

MAX_SENTENCE = 2000


def preflight_here(config: str | None) -> Obstacle | None:
    """Tests the node where it is called. Raises `BadInput` for a mistake in the configuration."""
    if os.environ.get("SLURM_STEP_NUM_TASKS") != os.environ.get("SLURM_STEP_NUM_NODES"):
        if os.environ.get("SLURM_PROCID") == "0":
            say("the preflight was left out, as the tasks of a node would test it all at once; put it in front of srun")
        return None
    node, began = for_this_node("%n"), time.monotonic()
    replies = [first := asyncio.run(run_own_tests(node, config, TestAlone(brief=True)))]
    if first.has_scripts:
        order = TestAlone(brief=True, scripts_within=plan_scripts(time.monotonic() - began))
        replies.append(asyncio.run(run_own_tests(node, config, order)))
    report = ActiveTestReport.of_all([reply.report for reply in replies if reply.report])
    return _judge(report, ActiveTestReport(), Ratings({node: first.checks}))[0]


def preflight_all(nodes: JobNodes, leaves: Mapping[str, str], gate: WholeJobGate) -> Obstacle | None:
    """Tests all the job's nodes, and tells the gate which of them its next run should avoid."""
    test = AllocationTest(nodes, leaves, brief=True)
    obstacle, gate.accused = _judge(test.run(), test.in_pairs, test.ratings)
    if silent := nodes.silent():
        gate.accused = sorted({*gate.accused, *silent})
        lost = summarize(dict.fromkeys(silent, SILENT))
        return Obstacle(f"{obstacle.reason}; {lost}" if obstacle else lost)
    return obstacle


def _judge(report: ActiveTestReport, in_pairs: ActiveTestReport, ratings: Ratings) -> tuple[Obstacle | None, list[str]]:
    """Why the job may not start, and the nodes at fault. It says all else that the user should know."""
    stopping = [each for each in report.problems if ratings.stops_jobs(each)]
    if not stopping:
        if report.problems:
            say(f"the preflight warns: {_describe(report.problems)}; going on all the same")
        if gaps := _describe_gaps(report, in_pairs):
            say(f"the preflight could not test {gaps}; going on all the same")
        return None, []
    own, shared = ([each for each in stopping if each.shared is wanted] for wanted in (False, True))
    parts = (_describe(own, " is at fault: "), shared and f"a shared fault: {_describe(shared)}")
    reason = f"the preflight failed: {'; '.join(part for part in parts if part)}"
    return Obstacle(reason), sorted({each.node for each in own})


def _describe(problems: Iterable[Problem], link: str = ": ") -> str:
    """The first problem of each node, and the first few that are no node's."""
    texts = [(each.node, f"{each.check}: {each.message}") for each in problems]
    by_node = {node: text for node, text in reversed(texts) if node != NO_NODE}
    others = [text for node, text in texts if node == NO_NODE]
    more = f"{len(others) - MAX_SHOWN} more" if len(others) > MAX_SHOWN else ""
    return one_line("; ".join(filter(None, (summarize(by_node, link), *others[:MAX_SHOWN], more))), MAX_SENTENCE)


def _describe_gaps(report: ActiveTestReport, in_pairs: ActiveTestReport) -> str:
    """What a pass should have covered. A kind whose hardware the node lacks is not worth a line in every job's log."""
    judged = {(each.node, each.subject) for each in (*report.passed, *report.problems)}
    tested, paired = {node for node, _ in judged}, {each.node for each in in_pairs.passed}
    of_pairs = set(in_pairs.untested)
    gaps: dict[str, dict[str, str]] = {}
    for each in report.untested:
        is_device = bool(Subject.device_kind(each.subject))
        if each in of_pairs:
            matters = is_device or each.node not in paired
        else:
            matters = each.node not in tested or (is_device and (each.node, each.subject) not in judged)
        if matters or each.outcome is Outcome.UNKNOWN:
            gaps.setdefault(each.node, {}).setdefault(each.check, each.reason)
    texts = {node: ", ".join(f"{check} ({why})" for check, why in own.items()) for node, own in gaps.items()}
    return one_line(summarize(texts), MAX_SENTENCE)

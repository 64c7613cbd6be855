"""Runs `dcgmi diag` on the GPUs that may be loaded."""

import re
from collections import defaultdict
from collections.abc import Sequence

from nodevet.checks.active.base import measured
from nodevet.checks.active.gpus import TargetGpu
from nodevet.checks.base import skipped, unknown
from nodevet.checks.dcgmi.check import LEVEL_SECONDS, Dcgmi
from nodevet.checks.dcgmi.ids import DcgmIds
from nodevet.checks.dcgmi.judging import DiagJudge
from nodevet.checks.dcgmi.rates import read_rates
from nodevet.checks.dcgmi.report import DiagReport, read_report
from nodevet.checks.vendor.design import join_setup, read_designs
from nodevet.checks.vendor.plan import VendorPlan
from nodevet.checks.vendor.running import run_program
from nodevet.host import Host
from nodevet.model import Finding, Outcome, Subject

QUESTION_SECONDS = 30.0  # for the version and the list of GPUs
FIRST_WITH_HEARTBEAT = (4, 4, 2)
LONG_LEVEL = 3
_CHOOSING_GPUS = ("-i", "--entity-id", "--gpuList", "-g", "--group", "-f", "--fakeGpuList")


async def run_diagnostic(check: Dcgmi, host: Host, plan: VendorPlan) -> list[Finding]:
    # The host engine does the work, as root. Neither a job's cgroup nor CUDA_VISIBLE_DEVICES holds it back.
    if plan.is_partial and not plan.gpus:
        return [skipped("this job has no NVIDIA GPU to test")]
    if plan.is_partial and check.arguments.has(*_CHOOSING_GPUS):
        return [unknown(Subject.NODE, "only some GPUs may be loaded now, but `arguments` chooses its own")]
    quick = host.within(min(QUESTION_SECONDS, check.timeout))
    version = await run_program(check, quick, plan, ["--version"])
    listing = await run_program(check, quick, plan, ["discovery", "--list", *_find_host_option(check)])
    if version.overdue or listing.overdue:
        return [unknown(Subject.NODE, "dcgmi does not answer when asked for its GPUs; restart nv-hostengine")]
    diagnostic = _Diagnostic(check, host, plan, DcgmIds(plan, listing.text), _has_heartbeat(version.text))
    return await diagnostic.run()


def _find_host_option(check: Dcgmi) -> Sequence[str]:
    """The site's `--host` with its value, as for a host engine that listens on a Unix socket."""
    words = check.arguments
    return words[words.index("--host") :][:2] if "--host" in words else ()


def _has_heartbeat(version: str) -> bool:
    """Whether the host engine can be told to stop the test when dcgmi is gone, as after SIGKILL."""
    found = re.search(r"version *: *(\d{1,4})\.(\d{1,4})\.(\d{1,4})", version, re.IGNORECASE)
    return bool(found and tuple(map(int, found.groups())) >= FIRST_WITH_HEARTBEAT)


class _Diagnostic:
    def __init__(self, check: Dcgmi, host: Host, plan: VendorPlan, ids: DcgmIds, has_heartbeat: bool) -> None:
        self._check = check
        self._host = host
        self._plan = plan
        self._ids = ids
        given = check.arguments
        self._arguments = [
            "diag",
            *given.unless_given(["--run", str(check.level)], "-r"),
            *given.unless_given(["--json"], "-j"),
            *given.unless_given(["--verbose"], "-v"),  # for the rates
            *(given.unless_given(["--enable-heartbeat"]) if has_heartbeat else ()),
            *given,
        ]

    async def run(self) -> list[Finding]:
        plan = self._plan
        by_model: dict[str, list[TargetGpu]] = defaultdict(list)  # DCGM refuses to test two models at once
        for gpu in plan.gpus:
            if self._ids.find_id(gpu) is not None:
                by_model[gpu.device.product].append(gpu)
        if self._check.arguments.has(*_CHOOSING_GPUS) or not (plan.is_partial or len(by_model) > 1):
            return await self._run_on(plan.gpus, [])
        if not by_model:
            return [unknown(Subject.NODE, "`dcgmi discovery --list` shows none of the GPUs that may be loaded")]
        findings: list[Finding] = []
        for gpus in by_model.values():
            findings += await self._run_on(gpus, ["-i", ",".join(str(self._ids.find_id(gpu)) for gpu in gpus)])
        unlisted = [gpu.subject for gpu in plan.gpus if self._ids.find_id(gpu) is None]
        return [*findings, *(skipped("DCGM does not list this GPU", subject) for subject in unlisted)]

    async def _run_on(self, gpus: Sequence[TargetGpu], choice: Sequence[str]) -> list[Finding]:
        check = self._check
        run = await run_program(check, self._host, self._plan, [*self._arguments, *choice])
        if run.overdue and check.level >= LONG_LEVEL and check.timeout < 2 * LEVEL_SECONDS[check.level]:
            return [unknown(Subject.NODE, f"level {check.level} can take longer than {check.timeout}; raise `timeout`")]
        report, subjects = read_report(run.text), [gpu.subject for gpu in gpus]
        own_choice = check.arguments.has(*_CHOOSING_GPUS)
        judge = DiagJudge(run, report, lambda id: self._ids.subject_of(id, report), [] if own_choice else subjects)
        findings = judge.judge(must_load=check.level > 1 and not check.arguments.has("-r", "--run"))
        named = {each.subject for each in findings}
        if report.tests and named != {Subject.NODE}:
            findings += [skipped("dcgmi gave no result for this GPU", each) for each in subjects if each not in named]
        return run.with_evidence(await self._add_rates(findings, report))

    async def _add_rates(self, findings: Sequence[Finding], report: DiagReport) -> list[Finding]:
        """Adds each GPU's measurements to its first finding, if it passed or only has a warning."""
        lines: dict[str, list[str]] = defaultdict(list)
        for result in (result for test in report.tests for result in test.results):
            if result.gpu is not None and result.info:
                lines[self._ids.subject_of(result.gpu, report)].append(result.info)
        designs = await read_designs(self._host, list(lines))
        tool = join_setup(f"DCGM {report.version}".strip(), self._check.arguments.digest)
        with_rates = []
        for finding in findings:
            subject, info = finding.subject, "\n".join(lines.pop(finding.subject, ()))
            if info and finding.outcome in (Outcome.PASS, Outcome.WARN):
                setup = join_setup(self._plan.setup_of(subject), tool)
                with_rates.append(measured(finding, *read_rates(info, setup, designs[subject].link)))
            else:
                with_rates.append(finding)
        return with_rates

"""Runs `nvbandwidth` on the GPUs that may be loaded, and judges how it ended."""

import re
from collections import defaultdict

from nodevet.checks.active.base import measured
from nodevet.checks.base import failed, passed, unknown
from nodevet.checks.nvbandwidth.check import Nvbandwidth
from nodevet.checks.nvbandwidth.measuring import CopiedGpu, find_isolated, measure
from nodevet.checks.nvbandwidth.report import CopyReport, ListedGpu, read_report
from nodevet.checks.vendor.cuda_errors import find_hardware_remedy
from nodevet.checks.vendor.design import join_setup, read_designs
from nodevet.checks.vendor.plan import VendorPlan
from nodevet.checks.vendor.running import ProgramRun, run_program
from nodevet.host import Host
from nodevet.model import MAX_EVIDENCE, Finding, Measurement, Subject
from nodevet.model.text import counted

TESTS = ("host_to_device_memcpy_ce", "device_to_host_memcpy_ce", "device_to_device_memcpy_write_ce")
BUFFER_MIB = 128  # its own 512 would take four times as long
_CORRUPT = re.compile(r"h_errorFlag == 0|Invalid value when checking the pattern")


async def run_copies(check: Nvbandwidth, host: Host, plan: VendorPlan) -> list[Finding]:
    given = check.arguments
    arguments = [
        *given.unless_given(["--json"], "-j"),
        *given.unless_given(["-b", str(BUFFER_MIB)], "--bufferSize"),
        *given,
        *given.unless_given(["-t", *TESTS], "--testcase", "-p", "--testcasePrefixes"),
    ]
    run = await run_program(check, host, plan, arguments, plan.cuda_env)
    report = read_report(run.text)
    if problem := _find_problem(run, report):
        return run.with_evidence([problem])
    gpus = await _place_gpus(host, plan, report, join_setup(f"nvbandwidth {report.version}", given.digest))
    measurements: dict[str, list[Measurement]] = defaultdict(list)
    for matrix in report.matrices:
        for subject, measurement in measure(matrix, gpus, plan.selection):
            measurements[subject].append(measurement)
    unchecked = "; its values are unchecked, because of -s" if given.has("-s", "--skipVerification") else ""
    doubts = {
        gpu.subject: "nvbandwidth measured nothing on this GPU" for gpu in gpus if gpu.subject not in measurements
    }
    for gpu in filter(None, (find_isolated(matrix, gpus) for matrix in report.matrices)):
        doubts[gpu.subject] = "nvbandwidth could not copy between this GPU and its siblings, which all reach each other"
    message = f"nvbandwidth measured its copies{unchecked}"
    findings = [
        unknown(gpu.subject, doubts[gpu.subject]) if gpu.subject in doubts else passed(gpu.subject, message)
        for gpu in gpus
    ]
    node = passed(Subject.NODE, f"nvbandwidth measured the copies of {counted(len(gpus), 'GPU')}{unchecked}")
    if report.broken_tests or not measurements:
        node = run.judge_unfinished("; ".join(report.broken_tests) or "it measured nothing")
    findings = [measured(each, *measurements.get(each.subject, ())) for each in (node, *findings)]
    return run.with_evidence(plan.skip_unnamed(findings))


def _find_problem(run: ProgramRun, report: CopyReport) -> Finding | None:
    """What makes the whole run count for nothing. Its errors don't say which GPU they are about."""
    said = (report.error or ("" if run.is_clean else run.text))[-MAX_EVIDENCE:]
    if _CORRUPT.search(said):
        return failed(Subject.NODE, "wrong-answer", "nvbandwidth: a copy arrived with other values than were sent")
    for line in said.splitlines():
        if remedy := find_hardware_remedy(line):
            return failed(Subject.NODE, "cuda-error", f"nvbandwidth: {line.strip()}", remedy)
    if report.error or not (report.is_whole and run.is_clean):
        return run.judge_unfinished(report.error)
    if not report.matrices:
        return run.judge_unfinished("; ".join(report.broken_tests) or "it waived every test")
    if len({len(matrix.cells[0]) for matrix in report.matrices}) > 1:
        return run.judge_unfinished("its matrices are of different numbers of GPUs")
    return None


async def _place_gpus(host: Host, plan: VendorPlan, report: CopyReport, tool: str) -> list[CopiedGpu]:
    """The GPU of each column. If the program tells no address, it has the order that we gave CUDA."""
    listed = report.gpus or [ListedGpu("", "")] * len(report.matrices[0].cells[0])
    in_order = [gpu.subject for gpu in plan.gpus]
    if len(in_order) != len(listed):
        in_order = [f"gpu:cuda-{index}" for index in range(len(listed))]
    subjects = [Subject.gpu(gpu.address) if gpu.address else each for gpu, each in zip(listed, in_order, strict=True)]
    designs = await read_designs(host, subjects)
    return [
        CopiedGpu(subject, gpu.product, join_setup(plan.setup_of(subject) or gpu.product, tool), designs[subject])
        for subject, gpu in zip(subjects, listed, strict=True)
    ]

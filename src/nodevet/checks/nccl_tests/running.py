"""Runs a program of nccl-tests on the GPUs that may be loaded."""

import os

from nodevet.checks.nccl_tests.check import CHOOSING_GPUS, NcclTests
from nodevet.checks.nccl_tests.judging import CollectiveJudge
from nodevet.checks.nccl_tests.output import read_output
from nodevet.checks.vendor.plan import VendorPlan
from nodevet.checks.vendor.running import run_program
from nodevet.host import Host
from nodevet.model import Finding

SIZE = "512M"  # near the top speed of NVLink, and three such buffers fit into any GPU that NCCL supports
COLLECTIVE_SECONDS = 60  # after which the program takes a collective for hung
_ENV = {  # unless the site sets them
    "NCCL_DEBUG": "WARN",  # or NCCL's own error names no cause
    "NCCL_MNNVL_ENABLE": "0",  # or NCCL refuses to start on an NVLink rack, unless a job's IMEX channel is there
}


async def run_collective(check: NcclTests, host: Host, plan: VendorPlan) -> list[Finding]:
    given, count = check.arguments, len(plan.gpus or plan.listed)
    arguments = [
        *(given.unless_given(["-g", str(count)], *CHOOSING_GPUS) if count else ()),
        *given.unless_given(["-b", SIZE], "--minbytes", "-e", "--maxbytes"),
        *given.unless_given(["-e", SIZE], "--maxbytes"),
        *given.unless_given(["-f", "2"], "--stepfactor", "-i", "--stepbytes"),
        *given,
    ]
    timeout = given.unless_given(["-T", str(COLLECTIVE_SECONDS)], "--timeout")
    env = {name: check.env.get(name) or os.environ.get(name) or value for name, value in _ENV.items()} | plan.cuda_env
    run = await run_program(check, host, plan, [*timeout, *arguments], env)
    if timeout and "USAGE:" in run.text and "--timeout" not in run.text:  # a build from before 2.13
        run = await run_program(check, host, plan, arguments, env)
    return run.with_evidence(CollectiveJudge(check, plan, run, read_output(run.text)).judge())

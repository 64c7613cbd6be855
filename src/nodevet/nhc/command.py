"""What `nodevet nhc` does: it sets up as NHC does, then runs the file once, in the background or as a load sensor."""

import asyncio
import contextlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from nodevet.host import Host, boot
from nodevet.model import one_line
from nodevet.nhc import conf, site
from nodevet.nhc.call import PATH
from nodevet.nhc.invocation import NOT_INHERITED, Invocation, fill_defaults
from nodevet.nhc.log import NhcLog
from nodevet.nhc.marking import MarkInSlurm, mark_node
from nodevet.nhc.session import NhcSession, initial_variables
from nodevet.nhc.standalone import StandaloneRun
from nodevet.runtime.files import write_atomically

SETUP_WITHIN = 30.0  # seconds, for the sysconfig file
_IN_THE_BACKGROUND = "NODEVET_NHC_DETACHED"


def run_command(invocation: Invocation, mark_in_slurm: MarkInSlurm) -> int:
    """Runs NHC's configuration in this process, whose environment it changes. Returns NHC's exit status."""
    for key in NOT_INHERITED:
        os.environ.pop(key, None)
    os.environ["PATH"] = PATH
    return asyncio.run(_run(invocation, mark_in_slurm))


async def _run(invocation: Invocation, mark_in_slurm: MarkInSlurm) -> int:
    host, variables = Host(), initial_variables(os.uname().nodename)
    log = NhcLog(variables)
    session = NhcSession(host.within(SETUP_WITHIN), variables, acts=True, output=log.write)
    session.syslog = log.syslog
    try:
        variables.set(invocation.values, export=True)
        for word in invocation.words:
            # `LOGFILE='>>/x 2>&1'` arrives without its quotes.
            key, _, value = word.partition("=")
            is_shell = "$" in value or value.startswith(("'", '"', "("))
            session.defer(word if is_shell else f"{key}={shlex.quote(value)}")
        if file := site.sysconfig(variables.get("NAME")):
            session.defer(*site.statements(conf.read(file)))
        await session.run_deferred()
        fill_defaults(variables)
        if "x" in invocation.flags:
            session.defer("set -x")
        if variables.get("EVAL_LINE"):
            await (run := StandaloneRun(session, log)).execute()
            return run.status
        log.open()
        if not Path(variables.get("CONFFILE")).is_file():
            log.warning(f"there is no {variables.get('CONFFILE')}, so nothing is checked")
            return 0
        if variables.is_on("DETACHED_MODE") and not os.environ.get(_IN_THE_BACKGROUND):
            return _detach(session, invocation.args)
        if variables.get("NHC_RM") == "sge":
            return await _serve_load_sensor(session, log)
        return await _run_once(session, log, mark_in_slurm)
    finally:
        session.close()
        await host.close_and_reap()


async def _run_once(session: NhcSession, log: NhcLog, mark_in_slurm: MarkInSlurm) -> int:
    variables, began = session.variables, time.monotonic()
    log.info("Node Health Check starting.", only_if="VERBOSE")
    marking = bool(variables.get("NHC_RM"))
    await (run := StandaloneRun(session, log)).execute()
    await session.finish()
    session.close()
    if run.failures and variables.is_on("DETACHED_MODE"):
        (file := Path(variables.get("RESULTFILE"))).parent.mkdir(parents=True, exist_ok=True)
        result = f"{run.failures[0].status} {one_line(run.failures[0].message, 4000)}\n"
        write_atomically(file, result.encode(), 0o600, concurrent=True)  # it may quote a user's command line
    passed = not run.failures and run.conclusive and variables.is_on("MARK_OFFLINE")
    if marking and (run.reason or passed):
        await mark_node(session.host, variables, log, run.reason, mark_in_slurm)
    if not run.status:
        log.info(f"Node Health Check completed successfully ({time.monotonic() - began:.0f}s).", only_if="VERBOSE")
    return run.status


def _detach(session: NhcSession, args: Sequence[str]) -> int:
    """Answers with the previous run's result, and starts the next."""
    variables, said = session.variables, ""
    file = Path(variables.get("RESULTFILE"))
    with contextlib.suppress(OSError):
        if time.time() - file.stat().st_mtime < boot.uptime(session.host):
            said = file.read_text(errors="replace")
        file.unlink()
    if not said and variables.is_on("DETACHED_MODE_FAIL_NODATA"):
        said = "1 Detached mode -- pending checks (no data found)"
    argv = [sys.executable, "-P", "-m", "nodevet", "nhc", "-n", variables.get("NAME"), *args]
    env, null = os.environ | {_IN_THE_BACKGROUND: "1"}, subprocess.DEVNULL
    # Not `posix_spawn`: conda's Python is built without its `setsid`.
    subprocess.Popen(argv, env=env, stdin=null, stdout=null, stderr=null, start_new_session=True)
    status, _, message = said.strip().partition(" ")
    if status.isdecimal() and int(status):
        print(f"ERROR Health check failed:  {one_line(message, 4000)}")
    return int(status) % 256 if status.isdecimal() else 0


async def _serve_load_sensor(session: NhcSession, log: NhcLog) -> int:
    """Speaks Grid Engine's protocol for a load sensor: one run for each line of input."""
    name = session.variables.get("HOSTNAME")
    for line in sys.stdin:
        if line.strip() == "quit":
            break
        session.host = session.host.new_round()
        await (run := StandaloneRun(session, log)).execute()
        session.close()
        diagnosis = f"NHC: {one_line(run.failures[0].message.public)}" if run.failures else "HEALTHY"
        print(f"begin\n{name}:healthy:{str(not run.failures).lower()}\n{name}:diagnosis:{diagnosis}\nend", flush=True)
    return 0

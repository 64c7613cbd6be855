"""`nodevet nhc`, and a symbolic link named like NHC. Its options are NHC's, so click has no part in it."""

import asyncio
import contextlib
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from nodevet.cli.nhc_marking import mark
from nodevet.errors import NodevetError
from nodevet.host import Host, boot
from nodevet.model import one_line
from nodevet.nhc import conf, site
from nodevet.nhc.call import PATH
from nodevet.nhc.invocation import NOT_INHERITED, USAGE, Invocation, fill_defaults
from nodevet.nhc.session import NhcSession, first_variables
from nodevet.nhc.standalone import Run
from nodevet.nhc.voice import Voice

SETUP_WITHIN = 30.0  # seconds, for the sysconfig file
_IN_THE_BACKGROUND = "NODEVET_NHC_DETACHED"


def fast(args: list[str], name: str = "nhc") -> int:
    try:
        invocation = Invocation.parse(args, name)
        if invocation.flags & {"h", "help"}:
            print(USAGE)
            return 0
        if "lint" in invocation.flags:
            return _lint(invocation)
        for key in NOT_INHERITED:
            os.environ.pop(key, None)
        os.environ["PATH"] = PATH
        return asyncio.run(_run(invocation, args))
    except NodevetError as error:
        problem, status = str(error), error.exit_status
    except OSError as error:
        problem, status = f"{error.filename}: {error.strerror}" if error.filename else "the set-up hangs", 2
    print(f"nodevet: {one_line(problem, 2000)}", file=sys.stderr)
    return status


def _lint(invocation: Invocation) -> int:
    from nodevet.cli.nhc_lint import lint

    values = invocation.values | {k: v for word in invocation.words for k, _, v in [word.partition("=")]}
    if sysconfig := site.sysconfig(values["NAME"]):
        values = site.plain_values(conf.read(sysconfig)) | values
    folder = Path(values.get("CONFDIR", "/etc/nhc"))
    file = Path(values.get("CONFFILE") or folder / f"{values['NAME']}.conf")
    copied = "CONFDIR" not in values and (file.parent / "scripts").is_dir()  # a site's folder, on somebody's laptop
    scripts = Path(values.get("INCDIR") or (file.parent if copied else folder) / "scripts")
    return lint(file, scripts, "json" in invocation.flags)


async def _run(invocation: Invocation, args: list[str]) -> int:
    host, variables = Host(), first_variables(os.uname().nodename)
    voice = Voice(variables)
    session = NhcSession(host.within(SETUP_WITHIN), variables, acts=True, output=voice.write)
    session.syslog = voice.syslog
    try:
        variables.set(invocation.values, export=True)
        for word in invocation.words:
            # `LOGFILE='>>/x 2>&1'` arrives without its quotes.
            key, _, value = word.partition("=")
            session.prepare(
                word if "$" in value or value.startswith(("'", '"', "(")) else f"{key}={shlex.quote(value)}"
            )
        if file := site.sysconfig(variables.get("NAME")):
            for statement in site.statements(conf.read(file)):
                session.prepare(statement)
        await session.settle()
        fill_defaults(variables)
        if "x" in invocation.flags:
            session.prepare("set -x")
        if variables.get("EVAL_LINE"):
            await (run := Run(session, voice)).perform()
            return run.status
        voice.open_log()
        if not Path(variables.get("CONFFILE")).is_file():
            voice.warning(f"there is no {variables.get('CONFFILE')}, so nothing is checked")
            return 0
        if variables.is_on("DETACHED_MODE") and not os.environ.get(_IN_THE_BACKGROUND):
            return _detach(session, args)
        return await (_sense(session, voice) if variables.get("NHC_RM") == "sge" else _once(session, voice))
    finally:
        session.close()
        host.close()


async def _once(session: NhcSession, voice: Voice) -> int:
    variables, began = session.variables, time.monotonic()
    voice.log("Node Health Check starting.", only_if="VERBOSE")
    marking = bool(variables.get("NHC_RM"))
    await (run := Run(session, voice)).perform()
    await session.finish()
    session.close()
    if run.failures and variables.is_on("DETACHED_MODE"):
        (file := Path(variables.get("RESULTFILE"))).parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o600)  # it may quote a user's command line
        file.write_text(f"{run.failures[0].status} {one_line(run.failures[0].message, 4000)}\n")
    passed = not run.failures and run.conclusive and variables.is_on("MARK_OFFLINE")
    if marking and (run.reason or passed):
        await mark(session.host, variables, voice, run.reason)
    if not run.status:
        voice.log(f"Node Health Check completed successfully ({time.monotonic() - began:.0f}s).", only_if="VERBOSE")
    return run.status


def _detach(session: NhcSession, args: list[str]) -> int:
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


async def _sense(session: NhcSession, voice: Voice) -> int:
    """Grid Engine's load sensor: one run for each line of input."""
    name = session.variables.get("HOSTNAME")
    for line in sys.stdin:
        if line.strip() == "quit":
            break
        session.host = session.host.new_round()
        await (run := Run(session, voice)).perform()
        session.close()
        diagnosis = f"NHC: {one_line(run.failures[0].message.public)}" if run.failures else "HEALTHY"
        print(f"begin\n{name}:healthy:{str(not run.failures).lower()}\n{name}:diagnosis:{diagnosis}\nend", flush=True)
    return 0

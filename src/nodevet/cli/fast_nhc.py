"""`nodevet nhc`, and a symbolic link named like NHC. Its options are NHC's, so click has no part in it."""

import os
import sys
from pathlib import Path

from nodevet.errors import NodevetError
from nodevet.host import Host
from nodevet.model import one_line
from nodevet.nhc.call import Variables
from nodevet.nhc.command import run_command
from nodevet.nhc.invocation import USAGE, Invocation
from nodevet.nhc.marking import MarkingFailed


def fast(args: list[str], name: str = "nhc") -> int:
    try:
        invocation = Invocation.parse(args, name)
        if invocation.flags & {"h", "help"}:
            print(USAGE)
            return 0
        if "lint" in invocation.flags:
            return _lint(*invocation.paths_to_lint(), as_json="json" in invocation.flags)
        return run_command(invocation, _mark_in_slurm)
    except NodevetError as error:
        problem, status = str(error), error.exit_status
    except OSError as error:
        problem, status = f"{error.filename}: {error.strerror}" if error.filename else "the set-up hangs", 2
    print(f"nodevet: {one_line(problem, 2000)}", file=sys.stderr)
    return status


def _lint(path: Path, scripts: Path, *, as_json: bool) -> int:
    from nodevet.cli import output
    from nodevet.nhc.lint import LintSource, problems

    found, file = problems(LintSource.read(path, scripts)), one_line(str(path), 4096)
    rows = [{"file": file, "line": each.line, "code": each.code, "message": each.message} for each in found]
    output.result(rows, (f"{file}:{each.line}: {each.code}: {each.message}" for each in found), as_json)
    return int(bool(found))


async def _mark_in_slurm(host: Host, variables: Variables, name: str, failure: str | None) -> str | None:
    """Joins `nodevet nhc` to the Slurm integration. Neither may import the other."""
    from nodevet.schedulers.slurm import nhc_marks
    from nodevet.schedulers.slurm.command_options import CommandOptions
    from nodevet.schedulers.slurm.controller import SlurmController
    from nodevet.schedulers.slurm.state import SlurmError

    folder, conf = os.path.dirname(variables.get("SLURM_SCONTROL")), variables.get("SLURM_CONF")
    options = CommandOptions(bin_dir=Path(folder) if folder else None, conf=Path(conf) if conf else None)
    theirs = variables.get("SLURM_SC_OFFLINE_ARGS" if failure else "SLURM_SC_ONLINE_ARGS").split()[1:]
    controller = SlurmController(host, name, options)
    try:
        step = nhc_marks.decide(await controller.node(), failure or "", variables.is_on("IGNORE_EMPTY_NOTE"))
        if step.changes:
            await controller.update(*(theirs or step.changes[:1]), *step.changes[1:])
    except SlurmError as error:
        raise MarkingFailed(str(error)) from None
    return step.why or None

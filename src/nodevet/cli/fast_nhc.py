"""`nodevet nhc`, and a symbolic link named like NHC. Its options are NHC's, so click has no part in it."""

import sys
from pathlib import Path

from nodevet.cli.nhc_marking import mark_in_slurm
from nodevet.errors import NodevetError
from nodevet.model import one_line
from nodevet.nhc.command import run_command
from nodevet.nhc.invocation import USAGE, Invocation


def fast(args: list[str], name: str = "nhc") -> int:
    try:
        invocation = Invocation.parse(args, name)
        if invocation.flags & {"h", "help"}:
            print(USAGE)
            return 0
        if "lint" in invocation.flags:
            return _lint(*invocation.paths_to_lint(), as_json="json" in invocation.flags)
        return run_command(invocation, mark_in_slurm)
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
    if as_json:
        output.json([{"file": file, "line": each.line, "code": each.code, "message": each.message} for each in found])
    else:
        for each in found:
            output.say(f"{file}:{each.line}: {each.code}: {each.message}")
    return int(bool(found))

from pathlib import Path

from nodevet.cli import output
from nodevet.model import one_line
from nodevet.nhc.lint import Source, problems


def lint(path: Path, scripts: Path, as_json: bool) -> int:
    """Prints what is wrong with an nhc.conf. Gives 1 if anything is."""
    found, file = problems(Source.read(path, scripts)), one_line(str(path), 4096)
    if as_json:
        output.json([{"file": file, "line": each.line, "code": each.code, "message": each.message} for each in found])
    else:
        for each in found:
            output.say(f"{file}:{each.line}: {each.code}: {each.message}")
    return int(bool(found))

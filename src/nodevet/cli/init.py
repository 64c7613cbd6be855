import asyncio
import contextlib
import json
import shlex
import socket
import sys
import textwrap
from importlib import resources
from pathlib import Path

import click

from nodevet.checks.defaults import DEFAULTS
from nodevet.checks.describe import Suggestion, describe
from nodevet.cli import options, output
from nodevet.cli.app import SHELLS, complete
from nodevet.host import Host
from nodevet.model import one_line

_HEAD = """\
# nodevet's configuration, describing this node as it is now. Delete what you don't want to require.
# Save it as /etc/nodevet/nodevet.toml; files in conf.d/ beside it are merged in. `nodevet doctor` checks it.

[agent]
# mode = "observe"    # record and show faults, but let all work start
# boot_grace = "5m"   # how long after a boot a failing check is "pending" and not a fault
"""


@click.command()
@options.root
@click.option("--systemd", is_flag=True, help="Print a systemd unit for this installation instead.")
@click.option("--hub", is_flag=True, help="With --systemd: the hub's unit, not the agent's.")
@click.option("--completion", type=click.Choice(SHELLS), help="Print this shell's completion script instead.")
@click.option(
    "--from-nhc", type=click.Path(path_type=Path), metavar="FILE", help="Print the equivalent of this nhc.conf instead."
)
def init(root: Path | None, systemd: bool, hub: bool, completion: str | None, from_nhc: Path | None) -> None:
    """Print a configuration that describes this node as it is now."""
    if sum(map(bool, (from_nhc, systemd, completion))) > 1:
        raise click.UsageError("give only one of --from-nhc, --systemd and --completion")
    if hub and not systemd:
        raise click.UsageError("--hub goes with --systemd")
    if completion:
        complete(f"{completion}_source")
        return
    if from_nhc:
        from nodevet.nhc.convert import convert
        from nodevet.nhc.lint import LintSource

        short, agent = "." not in socket.gethostname(), {"root": str(root)} if root else {}
        sys.stdout.buffer.write(convert(LintSource.read(from_nhc), short_names=short, agent=agent).encode())
        return
    if systemd:
        output.say(_unit("hub/nodevet-hub.service", "hub") if hub else _unit("agent/nodevet.service", "serve"))
        return
    lines = [_HEAD + (f"root = {_toml(str(root))}\n" if root else "")]
    lines += _comment(f"These checks run as well, unless default_checks = false: {', '.join(DEFAULTS)}.")
    for suggestion in asyncio.run(_describe(root or Path("/"))):
        name = _toml(suggestion.name) if "." in suggestion.name else suggestion.name
        lines += ["", *_comment(suggestion.comment), f"[checks.{name}]"]
        lines += [f"{key} = {_toml(value)}" for key, value in suggestion.options.items()]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode(errors="replace"))


def _unit(file: str, command: str) -> str:
    start = shlex.join([sys.executable, "-m", "nodevet", command]).replace("%", "%%")
    return resources.files("nodevet").joinpath(file).read_text().format(command=start).strip()


async def _describe(root: Path) -> list[Suggestion]:
    with contextlib.closing(Host(root)) as host:
        return await describe(host)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), 118, initial_indent="# ", subsequent_indent="# ")


def _toml(value: object) -> str:
    """A value in TOML, which writes strings, numbers, booleans and lists as JSON does."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

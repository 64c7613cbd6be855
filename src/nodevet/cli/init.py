import asyncio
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
@click.option(
    "--from-nhc", type=click.Path(path_type=Path), metavar="FILE", help="Print the equivalent of this nhc.conf instead."
)
def init(root: Path | None, systemd: bool, from_nhc: Path | None) -> None:
    """Print a configuration that describes this node as it is now."""
    if from_nhc and systemd:
        raise click.UsageError("give --from-nhc or --systemd, not both")
    if from_nhc:
        from nodevet.checks.nhc.convert import convert
        from nodevet.checks.nhc.lint import Source

        short, agent = "." not in socket.gethostname(), {"root": str(root)} if root else {}
        sys.stdout.buffer.write(convert(Source.read(from_nhc), short_names=short, agent=agent).encode())
        return
    if systemd:
        unit = resources.files("nodevet.agent").joinpath("nodevet.service").read_text()
        output.say(
            unit.format(command=shlex.join([sys.executable, "-m", "nodevet", "serve"]).replace("%", "%%")).strip()
        )
        return
    lines = [_HEAD + (f"root = {_toml(str(root))}\n" if root else "")]
    lines += _comment(f"These checks run as well, unless default_checks = false: {', '.join(DEFAULTS)}.")
    for suggestion in asyncio.run(_describe(root or Path("/"))):
        lines += ["", *_comment(suggestion.comment), f"[checks.{_key(suggestion.name)}]"]
        lines += [f"{key} = {_toml(value)}" for key, value in suggestion.options.items()]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode(errors="replace"))


async def _describe(root: Path) -> list[Suggestion]:
    host = Host(root)
    try:
        return await describe(host)
    finally:
        host.close()


def _comment(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), 118, initial_indent="# ", subsequent_indent="# ")


def _key(name: str) -> str:
    return _toml(name) if "." in name else name


def _toml(value: object) -> str:
    """JSON spells strings, numbers, booleans and lists as TOML does."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

"""Finds the command's module, and turns errors into a line and an exit status."""

import importlib
import os
import signal
import sys

import click

from nodevet import __version__
from nodevet.errors import NodevetError

COMMANDS = (
    "check",
    "init",
    "serve",
    "status",
    "watch",
    "history",
    "gate",
    "test",
    "report",
    "clear",
    "silence",
    "maintenance",
    "scan",
    "labels",
    "run",
    "blame",
    "slurm",
    "hq",
    "ray",
    "nhc",
    "hub",
    "fleet",
    "doctor",
    "bundle",
    "withdraw",
)
SHELLS = ("bash", "zsh", "fish")
_COMPLETE = "_NODEVET_COMPLETE"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:  # a shell is completing
                return None
            from nodevet.config import suggest

            raise click.UsageError(f"no command is named {cmd_name!r}; {suggest(cmd_name, COMMANDS)}", ctx)
        command: click.Command = getattr(importlib.import_module(f"nodevet.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="nodevet", message="%(prog)s %(version)s")
def nodevet() -> None:
    """One health verdict for this node. Start with `nodevet check`.

    Exit status: 0, work may start or the command succeeded; 1, work may not start; 2, bad usage, configuration or
    input; 3, no answer from the agent, or not permitted.
    """


def complete(instruction: str) -> int:
    from click.shell_completion import shell_complete

    return shell_complete(nodevet, {}, "nodevet", _COMPLETE, instruction)


def run() -> None:
    # The scripts pass no arguments, so a stray variable can't turn a real command into one that does nothing.
    if not sys.argv[1:] and (instruction := os.environ.get(_COMPLETE)):
        sys.exit(complete(instruction))
    # click's own handling would give status 1, which here means an unhealthy node.
    try:
        with nodevet.make_context("nodevet", sys.argv[1:]) as context:
            status = nodevet.invoke(context)
        sys.stdout.flush()
    except click.exceptions.Exit as done:
        status = done.exit_code
    except click.ClickException as error:
        error.show()
        status = 2
    except NodevetError as error:
        from nodevet.model import one_line

        click.echo(f"nodevet: {one_line(str(error), 2000)}", err=True)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 128 + signal.SIGPIPE
    except OSError as error:  # such as a full disk under the output
        click.echo(f"nodevet: {error}", err=True)
        status = 2
    except Exception:  # our own bug is not the node's fault
        sys.excepthook(*sys.exc_info())
        status = 2
    sys.exit(status)

"""`nodevet fleet inventory`."""

import click

COMMANDS: tuple[click.Command, ...] = ()

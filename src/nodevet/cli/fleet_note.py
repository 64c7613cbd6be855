"""`nodevet fleet note`."""

import click

COMMANDS: tuple[click.Command, ...] = ()

"""`nodevet fleet report`."""

import click

COMMANDS: tuple[click.Command, ...] = ()

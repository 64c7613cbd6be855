import click

from nodevet.cli.fast_nhc import fast


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def nhc(args: tuple[str, ...]) -> int:
    """Run an LBNL NHC configuration, as NHC does."""
    return fast([*args])

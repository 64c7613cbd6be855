import click

from nodevet.api.client import Client
from nodevet.cli import options, output


@click.command()
@click.argument("matching", nargs=-1, metavar="[CHECK] [SUBJECT] [CODE]")
@click.option("--all", "everything", is_flag=True, help="Clear every open fault.")
@click.option("--forget", is_flag=True, help="Also accept that the hardware is gone, such as a GPU or a port.")
@click.option("--verify", is_flag=True, help="Say that it was mended: the faults stay until the checks and tests pass.")
@options.reason
@options.as_json
@options.with_client
def clear(
    client: Client, matching: tuple[str, ...], everything: bool, forget: bool, verify: bool, reason: str, as_json: bool
) -> None:
    """Clear the faults that match every word given.

    What is still broken opens its fault again. After a repair, add --verify, so that the node passes its tests before
    it takes work. For hardware that was removed on purpose, add --forget; to ignore a check for a time, use
    `nodevet silence`.
    """
    if bool(matching) == everything:
        raise click.UsageError(
            "name a fault by its check, subject or code, as `nodevet status` shows them, or use --all"
        )
    if forget and verify:
        raise click.UsageError(
            "--verify says that it was mended, and --forget that it is gone; "
            "to test what is left, use --forget and then `nodevet test`"
        )
    output.change(client.clear(*matching, all=everything, reason=reason, forget=forget, verify=verify), as_json)

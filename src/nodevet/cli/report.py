import click

from nodevet.api.client import Client
from nodevet.cli import options, output
from nodevet.model import Remedy, Severity, Subject

_REMEDIES = [remedy.value for remedy in Remedy if remedy is not Remedy.RESTART_JOB]


@click.command()
@click.argument("message", nargs=-1, required=True)
@click.option("--subject", default=Subject.NODE, show_default=True, help="Such as gpu:0000:3b:00 or mount:/scratch.")
@click.option("--code", default="reported", show_default=True, help="Reports with different codes stay apart.")
@click.option("--severity", type=click.Choice([*map(str, Severity)], False), default="critical", show_default=True)
@click.option("--remedy", type=click.Choice(_REMEDIES, False), default="investigate", show_default=True)
@options.as_json
@options.with_client
def report(
    client: Client, message: tuple[str, ...], subject: str, code: str, severity: str, remedy: str, as_json: bool
) -> None:
    """Open a fault that only an operator can clear."""
    text = " ".join(message)
    change = client.report(text, subject=subject, code=code, severity=Severity(severity), remedy=Remedy(remedy))
    output.change(change, as_json)

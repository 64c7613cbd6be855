"""`nodevet hub`: runs the hub, and makes its credentials."""

import asyncio
import signal
from pathlib import Path

import click

from nodevet.api.endpoint import Endpoint
from nodevet.cli import options, output
from nodevet.cli.log import start_log
from nodevet.cli.wiring import SCHEDULERS
from nodevet.config.hosts import expand
from nodevet.errors import BadInput, needs_extra


@click.group(invoke_without_command=True)
@options.config
@options.endpoint
@click.option("--listen", type=options.Parsed("endpoint", Endpoint.parse), help="Also serve on this IP:PORT, with TLS.")
@click.option("--state-dir", type=options.FILE, metavar="DIR", help="Where SQLite's database is.")
@click.option("--credentials", type=options.FILE, metavar="DIR", help="The folder `hub` that `hub credentials` made.")
@click.option("--debug", is_flag=True, help="Log more.")
@click.pass_context
def hub(context: click.Context, /, config: Path | None, debug: bool, **overrides: object) -> None:
    """Run the fleet service, which agents with [fleet] report to."""
    if context.invoked_subcommand:
        return
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    start_log(debug)
    with needs_extra("hub", "the hub"):
        from nodevet.hub import event_loop, serve, settings
    with asyncio.Runner(loop_factory=event_loop.new_event_loop) as runner:
        runner.run(serve.serve(settings.load(config, SCHEDULERS, **overrides)))


@hub.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--hub", "hubs", metavar="NAMES", multiple=True, help="The names and addresses that reach the hub.")
@click.option("--nodes", metavar="HOSTS", multiple=True, help="A certificate for each, such as gpu[001-064].")
@click.option("--operator", "operators", metavar="NAME", multiple=True, help="A token that may change the fleet.")
@click.option("--reader", "readers", metavar="NAME", multiple=True, help="A token that may only look.")
@click.option("--fleet-token", is_flag=True, help="A token that speaks for any node, for a DaemonSet.")
@options.as_json
def credentials(
    folder: Path,
    hubs: tuple[str, ...],
    nodes: tuple[str, ...],
    operators: tuple[str, ...],
    readers: tuple[str, ...],
    fleet_token: bool,
    as_json: bool,
) -> None:
    """Make the certificates and tokens for TCP in FOLDER. Run it again to add more."""
    with needs_extra("hub", "making credentials"):
        from nodevet.hub.credentials import Authority
    names, hosts = [name.strip() for each in hubs for name in each.lower().split(",")], expand(",".join(nodes))
    if not names and not (folder / "hub/hub.pem").exists():
        raise BadInput("say by which names the hub is reached, as in --hub hub.example.org")
    if "fleet" in (people := (*operators, *readers)) or len(set(people)) < len(people):
        raise BadInput("each token needs a name of its own, and `fleet` is the fleet-wide token's")
    authority = Authority(folder)
    if names:
        authority.hub(names)
    for host in hosts:
        authority.node(host)
    for role, holders in (("operator", operators), ("reader", readers), ("fleet", ["fleet"] * fleet_token)):
        for name in holders:
            authority.token(role, name)
    made = list(dict.fromkeys(authority.made))
    if as_json:
        return output.json({"schema": 1, "files": [str(path) for path in made]})
    certificates = sum(path.parent.name == "nodes" for path in made)
    rows = [
        (f"{folder}/authority.pem", "signs more; keep it off the hub and the nodes"),
        (f"{folder}/hub/", "for the hub: hub.credentials"),
        (f"{folder}/ca.crt", "for everyone: fleet.ca"),
        *([(f"{folder}/nodes/NAME.pem", f"{certificates} new, each for its node only: fleet.cert")] if hosts else []),
        *((str(path), "for its holder only: fleet.token_file") for path in made if path.suffix == ".token"),
    ]
    output.table(("FILE", "USE"), rows)
    return None

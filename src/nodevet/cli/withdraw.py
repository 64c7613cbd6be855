import asyncio
import contextlib
from pathlib import Path

import click

from nodevet.agent.handle import NodeSettings, Withdrawal
from nodevet.agent.settings import AgentOptions, Settings
from nodevet.api import gate
from nodevet.api.client import Client
from nodevet.api.endpoint import Endpoint
from nodevet.cli import options, output, wiring
from nodevet.errors import NoAnswer, NodevetError
from nodevet.model import one_line
from nodevet.schedulers.slurm.withdrawal import withdraw_if_installed


@click.command()
@options.config
@options.endpoint
@click.option("--node", metavar="NAME", help="The node's name in its scheduler. Default: the agent's.")
@click.option("--all-nodes", is_flag=True, help="Every node of the cluster. Stop their agents first.")
@options.as_json
def withdraw(config: Path | None, endpoint: Endpoint | None, node: str | None, all_nodes: bool, as_json: bool) -> int:
    """Remove everything that nodevet has put into the scheduler, before uninstalling. It needs no agent.

    A bad node then takes work again. An agent that still runs leaves the scheduler alone until it is restarted.
    """
    if node and all_nodes:
        raise click.UsageError("give --node or --all-nodes, not both")
    loaded = wiring.load(config, endpoint=endpoint, node=node)
    elsewhere = node and node != _this_node(wiring.load(config, endpoint=endpoint))
    running_as = None if elsewhere else _stop_agent_writing(loaded)
    if running_as and not node and loaded.agent.node == AgentOptions().node:  # `serve --node` may have named it
        loaded = wiring.load(config, endpoint=endpoint, node=running_as)
    # The socket, and the hooks' traces beside it, belong to this node alone.
    settings = loaded.for_schedulers._replace(socket="") if elsewhere else loaded.for_schedulers
    results = asyncio.run(_withdraw(loaded, settings, all_nodes))
    results += [] if elsewhere else _remove_feature_file(loaded)
    lines = [f"{each.node}: removed {', '.join(each.removed)}" for each in results if each.removed]
    problems = [f"{each.node}: {each.problem}" for each in results if each.problem]
    if not results and not loaded.schedulers:
        lines = ["no scheduler is configured, so there is nothing to remove"]
    elif not lines and not problems:
        lines = [f"{'no node has anything' if all_nodes else f'{loaded.agent.node} has nothing'} of ours"]
    output.result({"schema": 1, "nodes": results}, (one_line(line, 2000) for line in lines), as_json)
    for sentence in problems + [each.advice for each in results if each.advice]:
        click.echo(f"nodevet: {one_line(sentence, 2000)}", err=True)
    return NoAnswer.exit_status if problems else 0


def _this_node(loaded: Settings) -> str:
    """This node's name, which `serve --node` may have changed."""
    with contextlib.suppress(NodevetError), Client(str(loaded.agent.endpoint), tls=loaded.tls) as client:
        return client.verdict().node
    return loaded.agent.node


def _stop_agent_writing(loaded: Settings) -> str | None:
    """Tells the agent, if one runs, to put nothing back. Returns its name for the node."""
    path = loaded.agent.endpoint.path
    reply = gate.ask_first([path], ["withdraw"], gate.QUICK_TIMEOUT) if path else None
    if reply and (reply.status or not reply.answered):
        raise NoAnswer(f"the agent would put everything back, so stop it first: {reply.sentence}")
    return reply.sentence if reply else None


def _remove_feature_file(loaded: Settings) -> list[Withdrawal]:
    """Node Feature Discovery then removes the labels that came from the file."""
    if not (path := loaded.agent.nfd_file):
        return []
    try:
        path.unlink()
    except FileNotFoundError:
        return []
    except OSError as error:
        return [Withdrawal(loaded.agent.node, problem=f"cannot remove {path}: {error.strerror}")]
    return [Withdrawal(loaded.agent.node, (f"the file {path}",))]


async def _withdraw(loaded: Settings, settings: NodeSettings, all_nodes: bool) -> list[Withdrawal]:
    if not loaded.schedulers:  # Slurm's hooks drain with no table
        return await withdraw_if_installed(settings, all_nodes)
    results = []
    for name, chosen in loaded.schedulers.items():
        if remove := wiring.integration(name).withdraw:
            results += await remove(settings, chosen, all_nodes)
    return results

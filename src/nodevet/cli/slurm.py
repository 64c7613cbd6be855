import contextlib
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import click

from nodevet.agent.settings import AgentOptions, Settings, load_last_good
from nodevet.api import last_verdict
from nodevet.api.endpoint import Endpoint, discover
from nodevet.api.hub_client import HubClient
from nodevet.cli import fast_slurm, options, wiring
from nodevet.cli.hub_options import with_hub
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.jobs.assessment import Assessment
from nodevet.jobs.fallback import check_in_place_of_agent, last_verdicts
from nodevet.model import Mode
from nodevet.schedulers.slurm import ask
from nodevet.schedulers.slurm import install as scripts
from nodevet.schedulers.slurm.hooks import Hook, HookSettings, say
from nodevet.schedulers.slurm.topology import find_installed_release, parse_release, write_blocks, write_tree

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OF_THE_JOB = ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_HOOKS = {
    "prolog": "Check the node before a job. If it is bad, drain it and exit 1, so that the job is requeued.",
    "epilog": "Check the node after a job, and drain it if it is bad. Always exits 0.",
    "healthcheck": "Check the node, and drain or resume it. Always exits 0.",
}


@click.group()
def slurm() -> None:
    """Slurm's hooks and topology. In a hook's --config and --endpoint, %n is the node's name."""


@slurm.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@options.config
@options.endpoint
def install(folder: Path, config: Path | None, endpoint: Endpoint | None) -> int:
    """Write the hook scripts into DIR, and print the lines for slurm.conf."""
    if "%n" not in str(config):
        loaded = wiring.load(config)
        if "slurm" not in loaded.schedulers:
            say("the configuration has no [slurm] table, so only the hooks will drain and resume")
        if loaded.agent.endpoint != AgentOptions().endpoint:
            endpoint = endpoint or loaded.agent.endpoint
    words = [f"--config={config.absolute()}"] if config else []
    words += [f"--endpoint={os.path.abspath(endpoint.path) if endpoint.path else endpoint}"] if endpoint else []
    click.echo(scripts.install(folder, words), nl=False)
    return 0


@slurm.command()
@click.argument("kind", type=click.Choice(["tree", "block"], case_sensitive=False), default="tree")
@click.option("--node", "nodes", metavar="HOSTS", multiple=True, help="Slurm's nodes. Default: all that the hub knows.")
@click.option("--block-size", type=click.IntRange(1, 65535), metavar="N", help="Default: the size of a full clique.")
@click.option("--release", metavar="YY.MM", help="The Slurm that is to read the blocks. Default: that of `sinfo`.")
@with_hub
def topology(client: HubClient, kind: str, nodes: tuple[str, ...], block_size: int | None, release: str | None) -> int:
    """Print a topology.conf with a switch, or a block, for each NVLink clique that the hub knows."""
    only = hosts.expand(",".join(nodes)) if nodes else None
    if kind == "block":
        reader = parse_release(release) if release else find_installed_release()
        file = write_blocks(client.cliques(), only, reader, block_size)
    elif block_size or release:
        raise click.UsageError("--block-size and --release are for `topology block`")
    else:
        file = write_tree(client.cliques(), only)
    click.echo(file.text, nl=False)
    for warning in file.warnings:
        click.echo(f"nodevet: {warning}", err=True)
    return 0


def _add_hook(name: str, help: str) -> None:
    @slurm.command(name, help=help)
    @options.config
    @options.endpoint
    @click.option("--timeout", type=options.DURATION, default=f"{ask.TIMEOUT}s", help="Default: 45s in all.")
    def command(config: Path | None, endpoint: Endpoint | None, timeout: float) -> NoReturn:
        _run(name, config, endpoint, fast_slurm.BEGAN + timeout)


def _run(name: str, config: Path | None, endpoint: Endpoint | None, deadline: float) -> NoReturn:
    hook = Hook(name, deadline, fast_slurm.reply)
    # A thread, as a signal's handler would not run while a read hangs.
    threading.Timer(deadline - time.monotonic(), _end, (hook, "ran out of time")).start()
    try:
        config = config and Path(ask.for_this_node(str(config)))
        endpoint = endpoint and Endpoint.parse(ask.for_this_node(str(endpoint)))
        settings = _hook_settings(config, endpoint)
        os.environ.setdefault("PATH", _PATH)
        for variable in _OF_THE_JOB:  # the checks are of the whole node
            os.environ.pop(variable, None)
        hook.run(settings, os.environ.get("SLURMD_NODENAME", ""))
    except Exception as error:  # our own bug must not drain a cluster
        _end(hook, f"failed: {error!r}")
    _end(hook)


def _hook_settings(config: Path | None, endpoint: Endpoint | None) -> HookSettings:
    loaded, sound = _load(config, endpoint)

    async def fallback(within: float) -> Assessment:
        away = last_verdict.read_all([loaded.agent.endpoint.path])
        if sound:
            return await check_in_place_of_agent(loaded, config, away, within=within)
        return replace(last_verdicts(away), trouble="so no check has run")

    deep = [name for name, check in loaded.checks.items() if check.deep]
    observing = loaded.agent.mode is Mode.OBSERVE
    return HookSettings(loaded.agent.endpoint, loaded.tls, observing, loaded.schedulers.get("slurm"), deep, fallback)


def _load(config: Path | None, endpoint: Endpoint | None) -> tuple[Settings, bool]:
    """The settings, and whether they are the agent's. A mistake in the files is no fault of the node."""
    try:
        return wiring.load(config, endpoint=endpoint), True
    except BadInput as error:
        say(str(error))
    with contextlib.suppress(BadInput):
        endpoint = endpoint or discover(config, trusted=True)
    if saved := load_last_good(config, wiring.TABLE_READERS, endpoint=endpoint):
        return saved, True
    return Settings(AgentOptions(endpoint=endpoint) if endpoint else AgentOptions(), {}), False


def _end(hook: Hook, how: str = "") -> NoReturn:
    if how:
        say(f"the hook {how}")
    os._exit(hook.status())  # it waits for no stuck thread, and the children die with us


for _name, _help in _HOOKS.items():
    _add_hook(_name, _help)

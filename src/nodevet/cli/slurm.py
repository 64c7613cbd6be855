import asyncio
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
from nodevet.api.gate import SYSTEM_SOCKET
from nodevet.api.hub_client import HubClient
from nodevet.cli import fast_slurm, options, wiring
from nodevet.cli.hub_options import with_hub
from nodevet.config import hosts
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.jobs.assessment import Assessment
from nodevet.jobs.fallback import check_in_place_of_agent, last_verdicts
from nodevet.model import Mode
from nodevet.schedulers.slurm import ask, conf_lines
from nodevet.schedulers.slurm import install as scripts
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.hooks import Hook, say
from nodevet.schedulers.slurm.judgement import HookSettings
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError
from nodevet.schedulers.slurm.topology import find_installed_release, parse_release, write_blocks, write_tree

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_OF_THE_JOB = ("SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_HOOKS = {
    "prolog": "Check the node before a job. If it is bad, drain it and exit 1, so that the job is requeued.",
    "epilog": "Check the node after a job, and drain it if it is bad. Requeue a job that exited 75. Always exits 0.",
    "healthcheck": "Check the node, and drain or resume it. Always exits 0.",
}


@click.group()
def slurm() -> None:
    """Slurm's hooks and topology. In a hook's --config and --endpoint, %n is the node's name."""


@slurm.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@options.raw_config
@options.raw_endpoint
@click.option("--replace", "replacing", is_flag=True, help="Don't also run the programs that slurm.conf names now.")
def install(folder: Path, config: str | None, endpoint: str | None, replacing: bool) -> int:
    """Write the hook scripts into DIR, and print the lines for slurm.conf.

    A Prolog, Epilog or health check that the site has already keeps running, beside ours.
    """
    file, where = Path(config) if config else None, Endpoint.parse(endpoint) if endpoint else None
    example = options.any_node_config(config)
    loaded = wiring.load(example) if example or not config else None
    if loaded and "slurm" not in loaded.schedulers:
        say("the configuration has no [slurm] table, so only the hooks will drain and resume")
    if loaded and "%n" not in str(config) and loaded.agent.endpoint != AgentOptions().endpoint:
        where = where or loaded.agent.endpoint
    observing = bool(loaded and loaded.agent.mode is Mode.OBSERVE)
    if observing and replacing:
        raise BadInput("in observe mode our hooks pass every job, so they can't replace yours; leave out --replace")
    site = asyncio.run(_find_slurm_config(loaded.schedulers.get("slurm") if loaded else None))
    if site and replacing:
        site = {key: value for key, value in site.items() if key not in map(str.lower, scripts.KEYS.values())}
    words = [f"--config={file.absolute()}"] if file else []
    words += [f"--endpoint={os.path.abspath(where.path) if where.path else where}"] if where else []
    click.echo(conf_lines.write(scripts.install(folder, words, site or {}), site, observing=observing), nl=False)
    return 0


async def _find_slurm_config(chosen: SlurmOptions | None) -> dict[str, str] | None:
    with contextlib.closing(Host()) as host:
        try:
            return await SlurmController(host, "", chosen or SlurmOptions()).config() or None
        except SlurmError as error:
            say(f"cannot see which programs Slurm runs now, so the lines would replace them: {error}")
            return None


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
        _run(name, config, endpoint, timeout)


def _run(name: str, config: Path | None, endpoint: Endpoint | None, timeout: float) -> NoReturn:
    hook = Hook(name, fast_slurm.BEGAN, timeout, fast_slurm.reply)
    try:
        if endpoint or not config:  # on a starved node, the time may be up before the configuration has been read
            hook.start_from_last_verdict(endpoint.path if endpoint else SYSTEM_SOCKET)
        # A thread, as a signal's handler would not run while a read hangs.
        threading.Thread(target=_end_at_deadline, args=(hook,)).start()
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

    unused = [loaded]

    async def fallback(within: float) -> Assessment:
        away = last_verdict.read_all([loaded.agent.endpoint.path])
        if not sound:
            return replace(last_verdicts(away), trouble="so no check has run")
        # Anew after the first time, or a check of a log would not see a line again.
        settings = unused.pop() if unused else _load(config, endpoint)[0]
        return await check_in_place_of_agent(settings, config, away, within=within)

    deep = [name for name, check in loaded.checks.items() if check.deep]
    observing = loaded.agent.mode is Mode.OBSERVE
    agent, slurm = loaded.agent, loaded.schedulers.get("slurm")
    return HookSettings(agent.node, agent.endpoint, loaded.tls, observing, slurm, deep, fallback)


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


def _end_at_deadline(hook: Hook) -> NoReturn:
    while (left := hook.deadline - time.monotonic()) > 0:  # the hook may put it off
        time.sleep(left)
    _end(hook, "ran out of time")


def _end(hook: Hook, how: str = "") -> NoReturn:
    if how:
        say(f"the hook {how}")
    os._exit(hook.status())  # it waits for no stuck thread, and the children die with us


for _name, _help in _HOOKS.items():
    _add_hook(_name, _help)

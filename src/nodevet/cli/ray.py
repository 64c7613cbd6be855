import asyncio
import logging
import sys
from asyncio.subprocess import PIPE
from functools import partial
from pathlib import Path

import click
import msgspec

from nodevet.agent import settings
from nodevet.api.endpoint import Endpoint
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.api.leases import pool_named
from nodevet.cli import options, wrapping
from nodevet.errors import BadInput
from nodevet.jobs.health import Health
from nodevet.jobs.stopping import until_told_to_stop
from nodevet.schedulers.ray.launch import Launch
from nodevet.schedulers.ray.supervisor import Supervisor
from nodevet.schedulers.ray.tenant import Tenant


@click.group()
def ray() -> None:
    """Keep Ray's tasks off a bad node."""


@ray.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--drain-deadline", type=options.DURATION, help="How long tasks may finish. Default: suits the fault.")
@click.option("--pool", metavar="NAME", help="Run a worker only while the autoscaler of this cluster leases the host.")
@wrapping.health_check
@wrapping.health_timeout
@wrapping.every
@wrapping.recover_after
@click.option("--rejoin/--no-rejoin", default=True, help="On a bad node, wait until it is well; or exit 75.")
@click.option("--all-gpus", is_flag=True, help="With one GPU out, don't join with the others.")
@wrapping.gpus
@options.config
@options.endpoint
def worker(
    args: tuple[str, ...],
    drain_deadline: float | None,
    pool: str | None,
    health_check: str | None,
    health_timeout: float,
    every: float,
    recover_after: int,
    rejoin: bool,
    all_gpus: bool,
    gpus: str | None,
    config: Path | None,
    endpoint: Endpoint | None,
) -> int:
    """Run a worker while its node is well: nodevet ray worker -- ARGS.

    ARGS are the options of `ray start`, or that whole command.
    """
    wrapping.require_time(every=every, health_timeout=health_timeout)
    if pool is not None and pool_named(pool) and not rejoin:
        raise BadInput("a host in a pool always comes back; leave out --no-rejoin")
    launch, health = Launch.parse(args), wrapping.health(config, endpoint, health_check, health_timeout, gpus, every)
    health.loyal = True
    labels = partial(_labels, config, endpoint)
    supervisor = Supervisor(launch, health, labels, every, recover_after, drain_deadline, not (all_gpus or pool))
    return asyncio.run(until_told_to_stop(_lend(supervisor, health, pool, config) if pool else supervisor.run(rejoin)))


async def _lend(supervisor: Supervisor, health: Health, pool: str, config: Path | None) -> int:
    loaded, verdict = settings.load(config, parts=None), await health.verdict()
    host = verdict.node if verdict else loaded.agent.node
    return await Tenant(supervisor, HubClient(loaded.fleet or FleetOptions(), node=host), pool, host).run()


async def _labels(config: Path | None, endpoint: Endpoint | None) -> dict[str, str]:
    """As `nodevet labels` finds them: from the agent, or else from the GPUs."""
    given = [
        *(("--config", str(config)) if config else ()),
        *(("--endpoint", f"unix://{endpoint}") if endpoint else ()),
    ]
    command = sys.executable, "-P", "-m", "nodevet", "labels", "--json", *given
    asking = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    said, complaint = await asking.communicate()
    if asking.returncode:
        why = complaint.decode(errors="replace").strip().removeprefix("nodevet: ")
        logging.getLogger("nodevet.schedulers").warning("the worker gets no labels: %s", why)
        return {}
    return msgspec.json.decode(said, type=dict[str, str])

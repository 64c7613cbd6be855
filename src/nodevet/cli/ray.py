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
from nodevet.cli import guard_options, options
from nodevet.errors import BadInput
from nodevet.jobs.gate_factory import make_gate
from nodevet.jobs.job import Job
from nodevet.jobs.supervisor import run_until_signal
from nodevet.schedulers.ray.launch import RayCommand
from nodevet.schedulers.ray.pool_host import PoolHost
from nodevet.schedulers.ray.supervisor import RaySupervisor


@click.group()
def ray() -> None:
    """Keep Ray's tasks off a bad node."""


@ray.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--drain-deadline", type=options.DURATION, help="How long tasks may finish. Default: suits the fault.")
@click.option("--pool", metavar="NAME", help="Run a worker only while the autoscaler of this cluster leases the host.")
@guard_options.health_check
@guard_options.health_timeout
@guard_options.every
@guard_options.recover_after
@click.option("--rejoin/--no-rejoin", default=True, help="On a bad node, wait until it is well; or exit 75.")
@click.option("--all-gpus", is_flag=True, help="With one GPU out, don't join with the others.")
@guard_options.gpus
@options.config
@options.endpoint
def worker(
    args: tuple[str, ...],
    drain_deadline: float | None,
    pool: str | None,
    health_check: tuple[str, ...],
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
    guard_options.require_time(every=every, health_timeout=health_timeout)
    if pool is not None and pool_named(pool) and not rejoin:
        raise BadInput("a host in a pool always comes back; leave out --no-rejoin")
    command, labels = RayCommand.parse(args), partial(_labels, config, endpoint)
    gate = make_gate(config, endpoint, health_check, health_timeout, every, guard_options.start_log())
    job, partly = Job.from_environment(gpus), not (all_gpus or pool)
    supervisor = RaySupervisor(gate, job, every, recover_after, rejoin, command, labels, drain_deadline, partly)
    return asyncio.run(run_until_signal(_lend(supervisor, pool, config) if pool else supervisor.run()))


async def _lend(supervisor: RaySupervisor, pool: str, config: Path | None) -> int:
    loaded, verdict = settings.load(config, schedulers=None), await supervisor.verdict()
    host = verdict.node if verdict else loaded.agent.node
    return await PoolHost(supervisor, HubClient(loaded.fleet or FleetOptions(), node=host), pool, host).run()


async def _labels(config: Path | None, endpoint: Endpoint | None) -> dict[str, str]:
    """The node's labels, as `nodevet labels` finds them: from the agent, or else from the GPUs."""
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

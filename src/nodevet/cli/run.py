from pathlib import Path

import click

from nodevet.api import gate
from nodevet.api.endpoint import Endpoint, discover
from nodevet.cli import options
from nodevet.errors import BadInput
from nodevet.jobs.extras import FullGuard
from nodevet.jobs.local import HealthCheck
from nodevet.jobs.run import MAX_REQUEUES


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--gpus", metavar="LIST", help="The job's GPUs. Default: from Slurm or CUDA_VISIBLE_DEVICES, else all.")
@click.option(
    "--max-requeues",
    type=click.IntRange(0),
    default=MAX_REQUEUES,
    show_default=True,
    help="After this many, the job's own status stands.",
)
@click.option("--health-check", metavar="SCRIPT", help="Also run this before the job, and after a failure.")
@click.option("--health-timeout", type=options.DURATION, default="60s", show_default=True, help="Longer is a failure.")
@click.option("--kill-on-fault", is_flag=True, help="End the job as soon as a critical fault opens.")
@click.option("--every", type=options.DURATION, default="30s", show_default=True, help="How often that runs SCRIPT.")
@click.option("--grace", type=options.DURATION, default="10s", show_default=True, help="From its SIGTERM to SIGKILL.")
@options.config
@options.endpoint
def run(
    command: tuple[str, ...],
    gpus: str | None,
    max_requeues: int,
    health_check: str | None,
    health_timeout: float,
    kill_on_fault: bool,
    every: float,
    grace: float,
    config: Path | None,
    endpoint: Endpoint | None,
) -> int:
    """Guard a job: nodevet run -- COMMAND.

    It doesn't start on a bad node. The exit status is 75 if the node is at fault, and otherwise the command's own; its
    own 75 becomes 76.
    """
    where = endpoint or discover(config)
    if where.host:
        raise BadInput(f"a job's guard asks the agent of its own node, on a socket, and not {where}")
    script = HealthCheck(health_check, health_timeout) if health_check else None
    sockets = [where.path] if endpoint or config else [*gate.default_sockets(), where.path]
    guard = FullGuard(
        sockets,
        gpus,
        max_requeues,
        config=config,
        script=script,
        kill=kill_on_fault,
        every=max(every, 0.1),
        grace=grace,
    )
    guard.named, guard.expects_agent = bool(endpoint or config), bool(endpoint) and not script
    return guard.run(list(command))

from pathlib import Path

import click

from nodevet.api.endpoint import Endpoint
from nodevet.cli import guard_options, options
from nodevet.jobs.gate_factory import make_gate
from nodevet.jobs.job import MAX_REQUEUES, Job
from nodevet.jobs.run import run_guarded
from nodevet.jobs.watch import KillOnFault


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@guard_options.gpus
@click.option(
    "--max-requeues", type=click.IntRange(0), default=MAX_REQUEUES, help="After this many, the job's own status stands."
)
@guard_options.health_check
@guard_options.health_timeout
@click.option("--kill-on-fault", is_flag=True, help="End the job as soon as a critical fault is confirmed.")
@guard_options.every
@click.option("--grace", type=options.DURATION, default="10s", help="From that SIGTERM to SIGKILL.")
@options.config
@options.endpoint
def run(
    command: tuple[str, ...],
    gpus: str | None,
    max_requeues: int,
    health_check: tuple[str, ...],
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
    gate = make_gate(config, endpoint, health_check, health_timeout)
    job = Job.from_environment(gpus, max_requeues)
    killer = KillOnFault(gate, job, max(every, 0.1), grace) if kill_on_fault else None
    return run_guarded(list(command), job, gate, killer)

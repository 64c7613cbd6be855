import asyncio
from pathlib import Path

import click

from nodevet.api.endpoint import Endpoint
from nodevet.cli import guard_options, options
from nodevet.jobs.gate_factory import make_gate
from nodevet.jobs.job import MAX_REQUEUES, Job
from nodevet.jobs.supervisor import run_until_signal
from nodevet.schedulers.hyperqueue import guard as task_guard
from nodevet.schedulers.hyperqueue.arguments import HqCommands
from nodevet.schedulers.hyperqueue.supervisor import HqSupervisor

_COUNT = click.IntRange(0, 999_999_999)


@click.group()
def hq() -> None:
    """Keep HyperQueue's tasks off a bad node."""


@hq.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@guard_options.health_check
@guard_options.health_timeout
@guard_options.every
@click.option("--cache", type=options.DURATION, default="2s", help="How long a check's result serves new tasks.")
@click.option("--rejoin", is_flag=True, help="On a bad node, wait until it is well and start a worker again.")
@guard_options.recover_after
@click.option("--max-requeues", type=_COUNT, default=MAX_REQUEUES, help="After this many, a task's failure stands.")
@click.option("--grace", type=options.DURATION, default="5m", help="The longest that a stop waits for running tasks.")
@click.option("--stop-timeout", type=options.DURATION, default="20s", help="From the stop request to a signal.")
@click.option(
    "--client-dir", type=options.FILE, metavar="DIR", help="Has a client's access.json, if the worker's lacks that."
)
@guard_options.gpus
@options.config
@options.endpoint
def worker(
    args: tuple[str, ...],
    health_check: tuple[str, ...],
    health_timeout: float,
    every: float,
    cache: float,
    rejoin: bool,
    recover_after: int,
    max_requeues: int,
    grace: float,
    stop_timeout: float,
    client_dir: Path | None,
    gpus: str | None,
    config: Path | None,
    endpoint: Endpoint | None,
) -> int:
    """Run a worker while its node is well: nodevet hq worker -- ARGS.

    ARGS are the options of `hq worker start`, or that whole command. The exit status is 75 if the node is at fault, and
    otherwise the worker's own.
    """
    guard_options.require_time(every=every, health_timeout=health_timeout, stop_timeout=stop_timeout)
    gate = make_gate(config, endpoint, health_check, health_timeout, cache, guard_options.start_log())
    job, commands = Job.from_environment(gpus, max_requeues), HqCommands.parse(args, client_dir)
    supervisor = HqSupervisor(gate, job, every, recover_after, rejoin, commands, grace, stop_timeout)
    return asyncio.run(run_until_signal(supervisor.run()))


@hq.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--max-requeues", type=_COUNT, help="After this many, the task's failure stands. Default: the worker's.")
@click.option("--strict", is_flag=True, help="Fail, with status 2, on a worker that has no wrapper.")
def guard(command: tuple[str, ...], max_requeues: int | None, strict: bool) -> int:
    """Guard a task: hq submit nodevet hq guard -- COMMAND.

    On a bad node the task is requeued, and does not fail. Otherwise the exit status is the command's own.
    """
    return task_guard.run(list(command), "" if max_requeues is None else str(max_requeues), strict)

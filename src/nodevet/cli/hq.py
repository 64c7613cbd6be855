import asyncio
import logging
from pathlib import Path

import click

from nodevet.agent import settings
from nodevet.api import gate
from nodevet.api.endpoint import Endpoint, discover
from nodevet.cli import options
from nodevet.errors import BadInput
from nodevet.schedulers.guard.environment import gpu_words
from nodevet.schedulers.guard.local import HealthCheck
from nodevet.schedulers.guard.run import MAX_REQUEUES
from nodevet.schedulers.hyperqueue import guard as task_guard
from nodevet.schedulers.hyperqueue.arguments import Commands
from nodevet.schedulers.hyperqueue.health import Health
from nodevet.schedulers.hyperqueue.wrapper import Wrapper

_COUNT = click.IntRange(0, 999_999_999)


@click.group()
def hq() -> None:
    """Keep HyperQueue's tasks off a bad node."""


@hq.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.option("--health-check", metavar="SCRIPT", help="The node is bad if this fails or hangs.")
@click.option("--health-timeout", type=options.DURATION, default="60s", help="Longer is a failure.")
@click.option("--every", type=options.DURATION, default="30s", help="How often to check.")
@click.option("--cache", type=options.DURATION, default="2s", help="How long a check's result serves new tasks.")
@click.option("--rejoin", is_flag=True, help="On a bad node, wait until it is well and start a worker again.")
@click.option("--recover-after", type=click.IntRange(1), default=3, help="Passes in a row that it waits for.")
@click.option("--max-requeues", type=_COUNT, default=MAX_REQUEUES, help="After this many, a task's failure stands.")
@click.option("--grace", type=options.DURATION, default="5m", help="The longest that a stop waits for running tasks.")
@click.option("--stop-timeout", type=options.DURATION, default="20s", help="From the stop request to a signal.")
@click.option("--gpus", metavar="LIST", help="The worker's GPUs. Default: Slurm's or CUDA_VISIBLE_DEVICES, else all.")
@options.config
@options.endpoint
def worker(
    args: tuple[str, ...],
    health_check: str | None,
    health_timeout: float,
    every: float,
    cache: float,
    rejoin: bool,
    recover_after: int,
    max_requeues: int,
    grace: float,
    stop_timeout: float,
    gpus: str | None,
    config: Path | None,
    endpoint: Endpoint | None,
) -> int:
    """Run a worker while its node is well: nodevet hq worker -- ARGS.

    ARGS are the options of `hq worker start`, or that whole command. The exit status is 75 if the node is at fault, and
    otherwise the worker's own.
    """
    for name, value in (("--every", every), ("--health-timeout", health_timeout), ("--stop-timeout", stop_timeout)):
        if value < 0.05:
            raise BadInput(f"{name} must be at least 0.05s")
    where = endpoint or discover(config)
    if where.host:
        raise BadInput(f"a worker's wrapper asks the agent of its own node, on a socket, and not {where}")
    script = None if health_check is None else HealthCheck(health_check, health_timeout)
    if config and not script:
        settings.load(config, parts=None)  # a mistake in it would otherwise leave the worker unchecked
    commands = Commands.parse(args)
    sockets = [where.path] if endpoint or config else [*dict.fromkeys([*gate.default_sockets(), where.path])]
    logging.basicConfig(format="%(asctime)s nodevet: %(message)s")
    logging.getLogger("nodevet").setLevel(logging.ERROR)  # each run of the checks would tell of the same fault
    logging.getLogger("nodevet.schedulers").setLevel(logging.INFO)
    health = Health(sockets, script, config, gpu_words(gpus), cache)
    return asyncio.run(Wrapper(commands, health, rejoin, recover_after, every, grace, stop_timeout, max_requeues).run())


@hq.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--max-requeues", type=_COUNT, help="After this many, the task's failure stands. Default: the worker's.")
@click.option("--strict", is_flag=True, help="Fail, with status 2, on a worker that has no wrapper.")
def guard(command: tuple[str, ...], max_requeues: int | None, strict: bool) -> int:
    """Guard a task: hq submit nodevet hq guard -- COMMAND.

    On a bad node the task is requeued, and does not fail. Otherwise the exit status is the command's own.
    """
    return task_guard.run(list(command), "" if max_requeues is None else str(max_requeues), strict)

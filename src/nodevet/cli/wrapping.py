"""What `hq worker` and `ray worker` share."""

import logging
from pathlib import Path

import click

from nodevet.agent import settings
from nodevet.api import gate
from nodevet.api.endpoint import Endpoint, discover
from nodevet.cli import options
from nodevet.errors import BadInput
from nodevet.jobs.environment import gpu_words
from nodevet.jobs.health import Health
from nodevet.jobs.local import HealthCheck

health_check = click.option("--health-check", metavar="SCRIPT", help="The node is bad if this fails or hangs.")
health_timeout = click.option("--health-timeout", type=options.DURATION, default="60s", help="Longer is a failure.")
every = click.option("--every", type=options.DURATION, default="30s", help="How often to check.")
recover_after = click.option(
    "--recover-after", type=click.IntRange(1), default=3, help="Passes in a row that it waits for."
)
gpus = click.option(
    "--gpus", metavar="LIST", help="The worker's GPUs. Default: Slurm's or CUDA_VISIBLE_DEVICES, else all."
)


def require_time(**spans: float) -> None:
    for name, value in spans.items():
        if value < 0.05:
            raise BadInput(f"--{name.replace('_', '-')} must be at least 0.05s")


def health(
    config: Path | None, endpoint: Endpoint | None, script: str | None, timeout: float, gpus: str | None, cache: float
) -> Health:
    """Also starts the log."""
    where = endpoint or discover(config)
    if where.host:
        raise BadInput(f"a worker's wrapper asks the agent of its own node, on a socket, and not {where}")
    check = None if script is None else HealthCheck(script, timeout)
    if config and not check:
        settings.load(config, parts=None)  # a mistake in it would otherwise leave the worker unchecked
    sockets = [where.path] if endpoint or config else [*dict.fromkeys([*gate.default_sockets(), where.path])]
    logging.basicConfig(format="%(asctime)s nodevet: %(message)s")
    logging.getLogger("nodevet").setLevel(logging.ERROR)  # each run of the checks would tell of the same fault
    logging.getLogger("nodevet.schedulers").setLevel(logging.INFO)
    logging.getLogger("nodevet.jobs").setLevel(logging.INFO)
    return Health(sockets, check, config, gpu_words(gpus), cache)

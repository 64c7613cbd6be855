"""What `run`, `hq worker` and `ray worker` share: the options that make a `Gate`."""

import logging
from collections.abc import Callable

import click

from nodevet.cli import options
from nodevet.errors import BadInput

health_check = click.option(
    "--health-check", metavar="SCRIPT", multiple=True, help="The node is bad if this fails or hangs. May be repeated."
)
health_timeout = click.option("--health-timeout", type=options.DURATION, default="60s", help="Longer is a failure.")
every = click.option("--every", type=options.DURATION, default="30s", help="How often to check while work runs.")
recover_after = click.option(
    "--recover-after", type=click.IntRange(1), default=3, help="Passes in a row that it waits for."
)
gpus = click.option("--gpus", metavar="LIST", help="Its own GPUs. Default: those that its environment names, else all.")


def require_time(**spans: float) -> None:
    for name, value in spans.items():
        if value < 0.05:
            raise BadInput(f"--{name.replace('_', '-')} must be at least 0.05s")


def start_log() -> Callable[[str], object]:
    """Starts a worker supervisor's log. Returns the function by which its gate warns."""
    logging.basicConfig(format="%(asctime)s nodevet: %(message)s")
    logging.getLogger("nodevet").setLevel(logging.ERROR)  # each run of the checks would tell of the same fault
    logging.getLogger("nodevet.schedulers").setLevel(logging.INFO)
    logging.getLogger("nodevet.jobs").setLevel(logging.INFO)
    return logging.getLogger("nodevet.jobs").warning

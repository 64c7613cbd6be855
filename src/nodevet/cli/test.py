import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from nodevet.agent.once import run_tests_once
from nodevet.api.endpoint import Endpoint, listens
from nodevet.cli import options, test_output, wiring
from nodevet.cli.check import interrupted_by_signals
from nodevet.errors import NotPermitted
from nodevet.host import allocation
from nodevet.model import ActiveTestReport

IN_JOB = "This tested the job's own devices, and told no agent."
NO_AGENT = "No agent took part, so no job was kept out and nothing was stored."


@click.command()
@click.option(
    "--for", "seconds", type=options.DURATION, help="A burn-in: test round after round for this long, such as 2h."
)
@click.option("--all-nodes", is_flag=True, help="Test every node of this Slurm allocation, alone and in pairs.")
@options.test_names
@click.option("--last", is_flag=True, help="Run nothing, and show the agent's latest measurements.")
@options.root
@options.as_json
@options.raw_config
@options.endpoint
@options.connection
def test(
    seconds: float | None,
    all_nodes: bool,
    names: tuple[str, ...],
    last: bool,
    root: Path | None,
    as_json: bool,
    config: str | None,
    endpoint: Endpoint | None,
    **connection: Any,
) -> int:
    """Load this node's hardware, and compare each device with its siblings.

    The agent keeps new jobs out, waits for those that run, and opens a fault for what it finds. In a job, this tests
    the job's own devices, with no agent.

    Exit status: 0, it passed; 1, it found a fault; 3, a test broke, or a GPU or a port could not be tested.
    """
    if last and (seconds or all_nodes or names):
        raise click.UsageError("--last runs nothing, so it can't go with --for, --all-nodes or --check")
    if all_nodes:
        from nodevet.cli.test_all_nodes import test_all_nodes

        return test_all_nodes(Path(config) if config else None, names, seconds or 0, as_json)
    file = options.config_here(config)
    if allocation.in_job() and not last:
        return test_output.show_report(_test_here(file, root, names, seconds or 0, IN_JOB), as_json)
    with options.open_client(file, endpoint, **connection) as client:
        if last:
            return test_output.show_measurements(client.measurements(), as_json)
        if root or not (endpoint or listens(client.endpoint)):
            return test_output.show_report(_test_here(file, root, names, seconds or 0, NO_AGENT), as_json)
        try:
            with test_output.progress_bar() as on_progress:
                report = client.test(names, seconds=seconds or 0, on_progress=on_progress)
        except NotPermitted as error:
            if not allocation.has_own_devices():
                raise NotPermitted(f"{error}. Inside a job, anybody may test that job's devices") from None
            report = _test_here(file, root, names, seconds or 0, IN_JOB)
    return test_output.show_report(report, as_json)


def _test_here(
    file: Path | None, root: Path | None, names: Sequence[str], seconds: float, note: str
) -> ActiveTestReport:
    settings = wiring.load(file, root=root)
    with interrupted_by_signals(), test_output.progress_bar() as on_progress:
        report = asyncio.run(run_tests_once(settings, names, seconds=seconds, on_progress=on_progress))
    return replace(report, notes=(*report.notes, note))

"""`nodevet test --all-nodes`."""

from collections.abc import Sequence
from pathlib import Path

from nodevet.cli import test_output
from nodevet.schedulers.slurm.all_nodes import run_allocation_test


def test_all_nodes(config: Path | None, names: Sequence[str], seconds: float, as_json: bool) -> int:
    """Returns the exit status. `config` still has its `%n`."""
    with test_output.progress_bar() as on_progress:
        report = run_allocation_test(None if config is None else str(config), names, float(seconds), on_progress)
    return test_output.show_report(report, as_json)

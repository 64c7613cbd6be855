"""Shows how far the tests have come, and what they found."""

import contextlib
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import click

from nodevet.cli import output
from nodevet.config.hosts import fold
from nodevet.model import (
    ActiveTestProgress,
    ActiveTestReport,
    Better,
    ComparedMeasurement,
    Comparison,
    Outcome,
    one_line,
)
from nodevet.model.text import counted
from nodevet.policy.outliers import format_value, group_of

COLUMNS = 4  # measurements side by side
MAX_LINES = 50  # of each list; --json has all


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[ActiveTestProgress], None]]:
    """Yields the function that takes each step. A terminal gets a bar, and a pipe only what is waited for."""
    if not sys.stderr.isatty():
        yield lambda step: None if step.step else click.echo(f"waiting: {one_line(step.doing)}", err=True)
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    bar = Progress(
        BarColumn(30), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    )
    task, latest = bar.add_task("", total=None), [(ActiveTestProgress(doing="the list of what can be tested"), 0.0)]

    def draw() -> Progress:
        step, began = latest[0]
        # A test tells nothing until it ends, so within a step the bar follows the plan.
        done = step.done + min(time.monotonic() - began, step.step * 0.95)
        doing = one_line(step.doing if step.step else f"waiting: {step.doing}")
        bar.update(task, description=doing, completed=min(done, step.planned * 0.99), total=step.planned or None)
        return bar

    def show(step: ActiveTestProgress) -> None:
        latest[0] = step, time.monotonic()

    with Live(get_renderable=draw, console=Console(stderr=True), transient=True):
        yield show


def show_report(report: ActiveTestReport, as_json: bool) -> int:
    """Prints the report, and returns the exit status."""
    doubt = report.find_doubt()
    status = 1 if report.found_fault else 3 if doubt or not (report.passed or report.problems) else 0
    if as_json:
        output.json(report)
        return status
    _show_tables(report)
    several = len(report.nodes) > 1
    _show_list("Not tested", _untested_rows(report, several))
    problems = sorted(report.problems, key=lambda each: each.outcome is not Outcome.FAIL)
    _show_list("Found", [(p.outcome, *[p.node] * several, p.check, p.code, p.message) for p in problems])
    for note in report.notes:
        output.say(one_line(note, 2000))
    output.say(_conclude(report, status))
    return status


def show_measurements(report: ActiveTestReport, as_json: bool) -> int:
    """Prints stored measurements, and returns 1 if there is an outlier among them."""
    if as_json:
        output.json(report)
    elif report.measurements:
        _show_tables(report)
        times = sorted(each.time for each in report.measurements)
        output.say(f"measured {' to '.join(dict.fromkeys(map(output.when, (times[0], times[-1]))))}")
    else:
        output.say("nothing has been measured yet; `nodevet test` does that")
    return 1 if report.outliers else 0


def _conclude(report: ActiveTestReport, status: int) -> str:
    nodes = one_line(fold(report.nodes), 200)
    if status == 1:
        failed = [each for each in report.problems if each.outcome is Outcome.FAIL]
        own = {each.node for each in report.outliers} - {each.node for each in failed if each.shared}
        own |= {each.node for each in failed if not each.shared}
        where = f"on {one_line(fold(own), 1000)}" if own else "that is no single node's"
        return f"the tests found a fault {where}"
    if doubt := report.find_doubt():
        return one_line(f"no pass: {doubt.node} was not fully tested: {doubt.check}: {doubt.reason}", 1000)
    if status:
        return "no pass: nothing was tested"
    tests = len({each.check for each in (*report.passed, *report.problems)})
    alone = sum(each.comparison is Comparison.NOT_COMPARED and bool(each.better) for each in report.measurements)
    but = f"; {alone} of {len(report.measurements)} measurements were not compared, for lack of others" if alone else ""
    return f"{nodes} passed {counted(tests, 'test')}{but}"


def _show_tables(report: ActiveTestReport) -> None:
    if len(report.nodes) > 1:
        _show_list("", _spread_rows(report.measurements), limit=None)
        return
    tables: dict[tuple[str, str], list[ComparedMeasurement]] = defaultdict(list)
    for each in report.measurements:
        tables[each.check, each.subject.partition(":")[0]].append(each)
    for (check, _), measurements in tables.items():
        names = list(dict.fromkeys((each.name, each.unit) for each in measurements))
        for at in range(0, len(names), COLUMNS):
            _show_list("", _device_rows(check, names[at : at + COLUMNS], measurements), limit=None)


def _device_rows(
    check: str, names: Sequence[tuple[str, str]], measurements: Sequence[ComparedMeasurement]
) -> list[Sequence[str]]:
    """One row for each subject, with a column for each of these measurements."""
    cells = {(each.subject, (each.name, each.unit)): each for each in measurements if (each.name, each.unit) in names}
    rows: list[Sequence[str]] = [(check, *(f"{name} ({unit})" if unit else name for name, unit in names))]
    for subject in dict.fromkeys(subject for subject, _ in cells):
        rows.append((subject, *(_cell(cells.get((subject, name))) for name in names)))
    columns = [[each for (_, key), each in cells.items() if key == name] for name in names]
    return [*rows, ("expected", *map(_expected, columns))]


def _cell(measurement: ComparedMeasurement | None) -> str:
    if not (m := measurement):
        return "-"
    difference = f" {(m.value - m.expected) / abs(m.expected):+.0%}".replace("-0%", "+0%") if m.expected else ""
    mark = {Comparison.OUTLIER: " OUTLIER", Comparison.SUSPECT: " suspect"}.get(m.comparison, "")
    return f"{format_value(m.value)}{difference}{mark}"


def _expected(column: Sequence[ComparedMeasurement]) -> str:
    compared = [(each.expected, each.against) for each in column if each.expected is not None]
    if not compared:
        return Comparison.NOT_COMPARED if any(each.better for each in column) else "-"
    values = sorted(value for value, _ in compared)
    span = " to ".join(dict.fromkeys(map(format_value, (values[0], values[-1]))))
    rest = f"; {len(column) - len(compared)} not compared" if len(compared) < len(column) else ""
    return f"{span} ({', '.join(dict.fromkeys(str(against) for _, against in compared))}){rest}"


def _spread_rows(measurements: Sequence[ComparedMeasurement]) -> list[Sequence[str]]:
    groups: dict[str, list[ComparedMeasurement]] = defaultdict(list)
    for each in measurements:
        groups[group_of(each)].append(each)
    rows: list[Sequence[str]] = []
    for group in groups.values():
        m, values = group[0], sorted(each.value for each in group)
        worst, best = (values[-1], values[0]) if m.better is Better.LOWER else (values[0], values[-1])
        outliers = {each.node for each in group if each.comparison is Comparison.OUTLIER}
        compared = any(each.comparison is not Comparison.NOT_COMPARED for each in group)
        judged = (
            f"OUTLIER {fold(outliers)}"
            if outliers
            else "ok"
            if compared
            else Comparison.NOT_COMPARED
            if m.better
            else "-"
        )
        numbers = map(format_value, (worst, statistics.median(values), best))
        name = f"{m.name} ({m.unit})" if m.unit else m.name
        rows.append((m.check, name, str(len(group)), *numbers, one_line(m.model, 28), judged))
    return [("CHECK", "MEASUREMENT", "COUNT", "WORST", "MEDIAN", "BEST", "MODEL", ""), *rows] if rows else []


def _untested_rows(report: ActiveTestReport, several: bool) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = []
    ordered = sorted(report.untested, key=lambda each: (each.outcome is Outcome.SKIP, each.check, each.reason))
    for (outcome, check, reason), group in groupby(ordered, lambda each: (each.outcome, each.check, each.reason)):
        nodes, subjects = map(dict.fromkeys, zip(*((each.node, each.subject) for each in group), strict=True))
        about = next(iter(subjects)) + (f" and {len(subjects) - 1} more" if len(subjects) > 1 else "")
        rows.append((outcome, *[fold(nodes)] * several, check, about, reason))
    return rows


def _show_list(title: str, rows: Sequence[Sequence[str]], limit: int | None = MAX_LINES) -> None:
    if not rows:
        return
    if title:
        output.say(f"{title}:")
    output.table((), rows[:limit])
    if limit and len(rows) > limit:
        output.say(f"and {len(rows) - limit} more, which --json shows")
    output.say()

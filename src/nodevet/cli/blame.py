import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.cli import options, output
from nodevet.errors import BadInput
from nodevet.model import Blame, Culprit, one_line

_TO_CONNECT = ("config", "endpoint", "timeout", "tls_ca", "tls_cert", "tls_key")
# What each form takes besides --json. A wrapper may give every command its --config and --endpoint.
_FORMS = {
    "since": ("until", "gpus", *_TO_CONNECT),
    "job": ("run", "no_srun", "token_file", *_TO_CONNECT),
    "log": ("config", "endpoint"),
}


@click.command()
@click.option("--job", metavar="ID", help="A past Slurm job, such as 812 or 812_3. All its nodes are asked.")
@click.option("--run", type=click.IntRange(1), metavar="N", help="Of a requeued job. Default: the last that failed.")
@click.option("--no-srun", is_flag=True, help="Don't start srun on nodes that can't be reached otherwise.")
@click.option("--log", metavar="FILE", help="A job's output, or - for standard input. It needs no agent.")
@click.option("--since", type=options.PAST, help="When a job began here, such as 2h or '2026-03-02 11:00'.")
@click.option("--until", type=options.PAST, help="When it ended. Default: now, and the checks run afresh.")
@click.option("--gpus", metavar="LIST", help="Its GPUs. Default: all.")
@options.as_json
@options.raw_config
@options.raw_endpoint
@options.connection
@options.token_file
@click.pass_context
def blame(context: click.Context, /, as_json: bool, **given: Any) -> int:
    """Say whose fault a job's failure was: give --job, --log or --since.

    The exit status is 75 if a node or something that nodes share was at fault, as for `run`, and otherwise 0.
    """
    form = _find_form(context, given)
    if form == "log":
        answer, lines = _blame_log(given["log"])
    elif form == "since":
        answer, lines = _blame_node(**{name: given[name] for name in (form, *_FORMS[form])})
    else:
        from nodevet.cli.blame_job import blame_slurm_job

        answer, lines = blame_slurm_job(**{name: given[name] for name in (form, *_FORMS[form])})
    output.result(answer, (one_line(line, 2000) for line in lines), as_json)
    return NODE_AT_FAULT if answer.culprit in (Culprit.NODE, Culprit.SHARED) else 0


def _find_form(context: click.Context, given: dict[str, Any]) -> str:
    typed = [name for name in given if context.get_parameter_source(name) is ParameterSource.COMMANDLINE]
    if len(forms := [name for name in _FORMS if name in typed]) != 1:
        raise click.UsageError("give one of --job, --log and --since")
    for name in typed:
        if name not in (forms[0], *_FORMS[forms[0]]):
            raise click.UsageError(f"--{name.replace('_', '-')} does not go with --{forms[0]}")
    return forms[0]


def _blame_log(file: str) -> tuple[Blame, list[str]]:
    from nodevet.jobs.output import blame_output

    if not file or (file == "-" and not sys.stdin):
        raise BadInput("--log needs a file's name, or - and an open standard input")
    answer = blame_output(sys.stdin.buffer if file == "-" else Path(file))
    lines = [answer.sentence]
    lines += [f"line {answer.line_number}: {answer.line}"] if answer.line else []
    lines += [f"suspects: {', '.join(answer.suspects)}"] if answer.suspects else []
    return answer, lines


def _blame_node(
    since: datetime, until: datetime | None, gpus: str | None, config: str | None, endpoint: str | None, **others: Any
) -> tuple[Blame, list[str]]:
    if until and since > until:
        raise BadInput(f"--since ({output.when(since)}) is later than --until ({output.when(until)})")
    with options.open_client(options.config_here(config), options.endpoint_here(endpoint), **others) as client:
        answer = client.blame(since, until, None if gpus is None else [gpu for gpu in gpus.split(",") if gpu.strip()])
    return answer, [answer.sentence]

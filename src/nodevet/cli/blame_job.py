"""`blame --job`: makes the ways to the nodes from the options, and prints the answer."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from nodevet.api import hub_access, last_good
from nodevet.api.endpoint import Endpoint, Tls
from nodevet.api.hub_client import HubClient
from nodevet.cli import options
from nodevet.config import Duration, decode, hosts
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.jobs.past.agents import AgentFinder
from nodevet.jobs.past.sources import NodeSources
from nodevet.model import Culprit, format_utc
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.past.blame import blame_job
from nodevet.schedulers.slurm.past.records import JOB_ID, SlurmRecords
from nodevet.schedulers.slurm.past.result import JobBlame, describe_ending
from nodevet.schedulers.slurm.past.through_srun import SrunAsker, leave_own_allocation

TIMEOUT = 30.0
MAX_LINES = 20  # about nodes; the JSON has them all


def blame_slurm_job(
    job: str,
    run: int | None,
    no_srun: bool,
    config: str | None,
    endpoint: str | None,
    timeout: float | None,
    tls_ca: Path | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    token_file: Path | None,
) -> tuple[JobBlame, list[str]]:
    if not JOB_ID.fullmatch(job := job.strip()):
        raise BadInput(f"{job[:64]!r} is not a job's id; write it like 812, 812_3 or 812+1")
    file = options.any_node_config(config)
    tls = options.given_tls(tls_ca, tls_cert, tls_key) if tls_cert or tls_key else None  # a hub needs only the CA
    sources = _find_sources(config, file, endpoint, tls, tls_ca, token_file, timeout or TIMEOUT)
    slurm = decode(last_good.document_for_client(file, "slurm").table("slurm"), SlurmOptions)
    slurm = replace(slurm, timeout=Duration(timeout)) if timeout else slurm
    on_nodes = [f"--config={os.path.abspath(config)}"] if config else []
    if endpoint and ("%n" in endpoint or sources.agents.only_agent) and (where := Endpoint.parse(endpoint)).path:
        on_nodes.append(f"--endpoint={os.path.abspath(where.path)}")
    own_job, own_nodes = leave_own_allocation()

    async def ask() -> JobBlame:
        with contextlib.closing(Host()) as host:
            controller = SlurmController(host, "", slurm)
            records = SlurmRecords(controller)
            srun = None if no_srun else SrunAsker(controller, on_nodes, own_job, own_nodes)
            return await blame_job(await records.find_job(job), records, sources, srun, run)

    answer = asyncio.run(ask())
    return answer, list(_describe(answer))


def _find_sources(
    config: str | None,
    file: Path | None,
    endpoint: str | None,
    tls: Tls | None,
    ca: Path | None,
    token_file: Path | None,
    timeout: float,
) -> NodeSources:
    """An `--endpoint` at which no agent answers is taken for a hub's."""
    agents = AgentFinder(config, endpoint, tls, timeout)
    named = Endpoint.parse(endpoint) if not agents.only_agent and endpoint and "%n" not in endpoint else None
    access = hub_access.discover(file, named, ca, token_file)
    usual = access.endpoint == hub_access.FleetOptions().endpoint
    absent = not named and usual and not os.path.exists(access.endpoint[0].path)
    return NodeSources(agents, None if absent else HubClient(access, timeout=timeout))


def _describe(answer: JobBlame) -> Iterator[str]:
    yield answer.sentence
    if answer.suspects:
        yield f"suspects: {hosts.fold(answer.suspects)}"
    if answer.line:
        yield f"output: {answer.line}"
    groups: dict[str, list[str]] = {}
    for each in sorted(answer.answers, key=lambda each: (each.culprit is not Culprit.NODE, not each.suspect)):
        said = each.reason.replace(f"no critical fault of {each.node.lower()} ", "no critical fault ")
        asked = "not asked" if each.source == "none" else f"from {each.source}"
        groups.setdefault(f"({asked}): {said}", []).append(each.node)
    for said, names in sorted(groups.items(), key=lambda group: "no critical fault " in group[0])[:MAX_LINES]:
        yield f"{hosts.fold(names)} {said}"
    if len(groups) > MAX_LINES:
        yield "--json has the answers of the other nodes"
    for number, run in enumerate(answer.runs if answer.runs[1:] else (), 1):
        when = f" at {format_utc(run.end)}" if run.end else ""
        yield f"run {number} {describe_ending(run)}{when}, on {hosts.fold(run.nodes) or 'nodes that are not known'}"
    if answer.other_failures:
        yield f"other tasks of the array that failed: {answer.other_failures}; name one as in --job {answer.job}"

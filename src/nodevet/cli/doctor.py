import asyncio
import re
from datetime import UTC, datetime
from pathlib import Path

import click

from nodevet.agent import diagnosis, settings
from nodevet.agent.handle import Remark, RemarkLevel
from nodevet.api.client import Client
from nodevet.api.endpoint import Endpoint
from nodevet.checks.preview import CheckPreview, preview
from nodevet.cli import options, output, wiring
from nodevet.config import Document
from nodevet.errors import BadInput, NodevetError
from nodevet.model import AGENT, Outcome


@click.command()
@click.option(
    "--node", metavar="NAME", help="Read the configuration as this node would, and list what would run there."
)
@options.raw_config
@options.endpoint
@options.as_json
def doctor(node: str | None, config: str | None, endpoint: Endpoint | None, as_json: bool) -> int:
    """Find mistakes in the set-up. It needs no agent, and runs no check.

    The exit status is 2 if there is a problem, and 0 if there are only warnings.
    """
    checks: list[CheckPreview] = []
    try:
        if node is None:
            remarks = _examine_this_node(options.config_here(config), endpoint)
        else:
            remarks, checks = _examine_other_node(node := node.strip().lower(), config)
    except BadInput as error:
        if not as_json:
            raise
        remarks = [Remark(RemarkLevel.PROBLEM, "configuration", str(error))]
    remarks = diagnosis.merge_repeats(remarks)
    ok = all(remark.level is not RemarkLevel.PROBLEM for remark in remarks)
    if as_json:
        output.json({"schema": 1, "ok": ok, "remarks": remarks} | ({"node": node, "checks": checks} if node else {}))
    else:
        _show_checks(checks)
        output.table(("RESULT", "ABOUT", "MESSAGE"), [(r.level, r.about, r.message) for r in remarks])
    return 0 if ok else 2


def _show_checks(checks: list[CheckPreview]) -> None:
    rows = [
        (c.name, c.kind, c.mode, c.severity, c.runs, "; ".join(f"{key} = {value}" for key, value in c.options.items()))
        for c in checks
    ]
    if rows:
        output.table(("CHECK", "KIND", "MODE", "SEVERITY", "RUNS", "OPTIONS"), rows)
        output.say()


def _examine_this_node(config: Path | None, endpoint: Endpoint | None) -> list[Remark]:
    loaded = wiring.load(config, endpoint=endpoint)
    of_agent, node = _ask_agent(loaded, bool(config or endpoint))
    if node and loaded.agent.node == settings.AgentOptions().node:  # `serve --node` may have named it
        loaded = wiring.load(config, endpoint=endpoint, node=node)
    return [*asyncio.run(_examine(loaded)), *_examine_hub(config), *of_agent]


def _examine_other_node(node: str, config: str | None) -> tuple[list[Remark], list[CheckPreview]]:
    """It asks no agent, scheduler or hub, since those of this machine say nothing about that node."""
    if not re.fullmatch(r"[\w.-]{1,253}", node):
        raise BadInput(f"--node: {node[:80]!r} is not one node's name")
    file, remarks = None if config is None else Path(config.replace("%n", node.partition(".")[0])), []
    loaded = wiring.load(file, node=node, root=Path("/"))
    table = Document.load(file).table("agent")
    if (key := table.find("node")) and (fixed := str(table.values[key]).lower()) not in (node, node.partition(".")[0]):
        advice = f"with this file, {node} would call itself {fixed}, and run that node's checks; leave the key out"
        remarks.append(Remark(RemarkLevel.WARNING, "agent.node", advice))
    parts = {"repair": loaded.repair, "fleet": loaded.fleet, "notify": loaded.notify, "metrics": loaded.metrics}
    if turned_on := [*loaded.schedulers, *(name for name, part in parts.items() if part)]:
        remarks.append(Remark(RemarkLevel.OK, "configuration", f"also turned on: {', '.join(turned_on)}"))
    checks = [preview(name, check, loaded.agent.mode) for name, check in loaded.checks.items()]
    return [*asyncio.run(diagnosis.examine_for_other_node(loaded)), *remarks, *_examine_hub(file)], checks


async def _examine(loaded: settings.Settings) -> list[Remark]:
    remarks = await diagnosis.examine(loaded)
    for name, chosen in loaded.schedulers.items():
        remarks += await wiring.integration(name).examine(loaded.for_schedulers, chosen)
    if loaded.fleet:
        from nodevet.agent.fleet.diagnosis import examine

        remarks += await examine(loaded.fleet, loaded.agent.node)
    return remarks


def _examine_hub(config: Path | None) -> list[Remark]:
    """Reads `[hub]` as the hub would. The agent passes over that table, so nothing else finds a mistake in it."""
    if "hub" not in Document.load(config).values:
        return []
    from nodevet.hub import settings as hub_settings

    try:
        hub = hub_settings.load(config, wiring.SCHEDULERS).hub
    except BadInput as error:
        return [Remark(RemarkLevel.PROBLEM, "hub", str(error))]
    where = " and ".join(map(str, filter(None, (hub.endpoint, hub.listen))))
    return [Remark(RemarkLevel.OK, "hub", f"a hub with this file would listen on {where}")]


def _ask_agent(loaded: settings.Settings, named: bool) -> tuple[list[Remark], str | None]:
    """What the running agent shows of the set-up, and the name that it has for the node, if it answers."""
    try:
        with Client(str(loaded.agent.endpoint) if named else None, tls=loaded.tls, timeout=3) as client:
            verdict = client.verdict()
            changed = max((file.stat().st_mtime for file in loaded.files), default=0)
            since = client.history(datetime.fromtimestamp(changed, UTC)) if changed else ()
            stale = bool(changed) and not any(event.code in ("started", "reloaded") for event in since)
    except NodevetError as error:
        return [Remark(RemarkLevel.WARNING, "agent", str(error))], None
    warnings = [("agent", fault.message) for fault in verdict.faults if fault.check == AGENT]
    for check in verdict.checks:
        if check.outcome is Outcome.UNKNOWN:
            warnings.append((f"checks.{check.name}", f"cannot tell: {check.message}"))
    if verdict.reload_error:
        warnings.append(("agent", f"it runs on its last good settings: {verdict.reload_error}"))
    if stale:
        warnings.append(("agent", "the configuration has changed since the agent read it; reload it with SIGHUP"))
    answers = Remark(RemarkLevel.OK, "agent", f"answers at {client.endpoint}; {verdict.node} is {verdict.state}")
    return [answers, *(Remark(RemarkLevel.WARNING, *warning) for warning in warnings)], verdict.node

"""Checks `[fleet]` for `doctor`. It opens no stream, which the hub would take for a second agent."""

from functools import partial

from msgspec.structs import replace

from nodevet.agent.handle import Remark, RemarkLevel
from nodevet.api.hub_access import FleetOptions
from nodevet.api.hub_client import HubClient
from nodevet.errors import NoAnswer, NodevetError
from nodevet.runtime.threads import in_thread


async def examine(options: FleetOptions, node: str) -> list[Remark]:
    remarks = []
    for where in options.endpoint:
        client = HubClient(replace(options, endpoint=(where,)), node=node, timeout=5)
        try:
            await in_thread(partial(client.get, "welcome", dict, node=node))
            remarks.append(Remark(RemarkLevel.OK, "fleet", f"the hub at {where} lets us speak for {node}"))
        except NodevetError as error:
            level = RemarkLevel.WARNING if isinstance(error, NoAnswer) else RemarkLevel.PROBLEM
            remarks.append(Remark(level, "fleet", str(error)))
    return remarks

"""Removes our drain, features and comment from Slurm, for `nodevet withdraw`."""

import contextlib

from msgspec.structs import replace

from nodevet.agent.handle import NodeSettings, Withdrawal
from nodevet.host import Host
from nodevet.schedulers.slurm import comments, drains, features, install, ownership, traces
from nodevet.schedulers.slurm.controller import SlurmController
from nodevet.schedulers.slurm.options import SlurmOptions
from nodevet.schedulers.slurm.state import SlurmError


async def withdraw(settings: NodeSettings, options: SlurmOptions, all_nodes: bool) -> list[Withdrawal]:
    traces.leave(settings.socket, traces.WITHDRAWN)  # first, or a hook could drain the node again
    with contextlib.closing(Host()) as host:
        here = SlurmController(host, settings.node, options)
        try:
            names = await here.nodes_that_mention("nodevet") if all_nodes else [settings.node]
            to_do = install.steps_to_uninstall(await here.config())
        except SlurmError as error:
            return [Withdrawal(settings.node, problem=str(error))]
        results = [
            await _withdraw_node(here.for_node(name), settings.socket if name == settings.node else "")
            for name in names
        ]
    advice = f"slurm.conf still runs our hooks: {'; '.join(to_do)}" if to_do else ""
    return [*results, Withdrawal(settings.node, advice=advice)] if all_nodes else [replace(results[0], advice=advice)]


async def withdraw_if_installed(settings: NodeSettings, all_nodes: bool) -> list[Withdrawal]:
    """Like `withdraw`, for a configuration with no `[slurm]` table. It does nothing on a machine without Slurm."""
    with contextlib.closing(Host()) as host:
        if not await SlurmController(host, settings.node, SlurmOptions()).is_installed():
            return []
    return await withdraw(settings, SlurmOptions(), all_nodes)


async def _withdraw_node(controller: SlurmController, socket: str) -> Withdrawal:
    removed = []
    try:
        node = ownership.adopt_by_traces(await controller.node(), socket)
        steps = {
            "the drain" if node.out else "the last drain's reason": drains.lift(node).changes,
            "the features": features.changes(node, ()),
        }
        for what, changes in steps.items():
            if changes:
                await controller.update(*changes)
                removed.append(what)
        traces.erase(socket, traces.OUR_DRAIN)
        if changes := comments.changes(await controller.comment(), ""):
            await controller.update(*changes)
            removed.append("the comment")
    except SlurmError as error:
        return Withdrawal(controller.name, tuple(removed), str(error))
    return Withdrawal(controller.name, tuple(removed))

"""Runs a hub until it is told to stop."""

import asyncio
import gc
import logging
import signal

from nodevet.agent.systemd import Systemd
from nodevet.hub import upkeep
from nodevet.hub.core import Hub
from nodevet.hub.server import api
from nodevet.hub.server.listeners import serving
from nodevet.hub.settings import Settings

LAST_WORD = 9  # seconds after which a stop that is stuck ends the process; nothing that was answered is lost by that
log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    hub, stop, systemd = Hub(settings.hub), asyncio.Event(), Systemd()
    await hub.store.load()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    routes = [*api.ROUTES]
    async with serving(hub, routes), asyncio.TaskGroup() as group:
        duties = [hub.store.attend(), hub.watch.attend(), upkeep.attend(hub.store, hub.options)]
        tasks = [*map(group.create_task, (*duties, systemd.feed_watchdog()))]
        where = " and ".join(map(str, filter(None, (hub.options.endpoint, hub.options.listen))))
        log.info("listening on %s, with %s", where, hub.store.database.name)
        systemd.notify("READY=1")
        gc.freeze()  # what is loaded by now stays, so no collection need walk it
        await stop.wait()
        signal.alarm(LAST_WORD)
        for task in tasks:
            task.cancel()

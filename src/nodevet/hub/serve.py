"""Runs a hub until it is told to stop."""

import asyncio
import contextlib
import gc
import logging
import signal

from nodevet.errors import StoreError
from nodevet.hub import housekeeping
from nodevet.hub.core import Hub
from nodevet.hub.notices import HubOutboxStore
from nodevet.hub.page import report_page
from nodevet.hub.page import routes as page
from nodevet.hub.records import NODES
from nodevet.hub.server import api, inventory_api, metrics, notes_api, report_api, tests_api
from nodevet.hub.server.listeners import serving
from nodevet.hub.settings import HubSettings
from nodevet.notify.dispatcher import Dispatcher
from nodevet.notify.sending import prepare
from nodevet.runtime.systemd import SystemdNotifier

STOP_TIMEOUT = 9  # seconds after which a stop that is stuck ends the process; nothing that was answered is lost by that
# A transaction costs as much as five of its steps, so a large fleet's steps are gathered for a moment.
PAUSE_PER_NODE, LONGEST_PAUSE = 1e-5, 0.1  # seconds
GC_THRESHOLDS = 10_000, 10, 10  # with Python's own, a tenth of the CPU for connecting goes into finding no garbage
log = logging.getLogger(__name__)


async def serve(settings: HubSettings) -> None:
    setup = prepare(settings.notify) if settings.notify else None
    hub, stop, systemd = Hub(settings.hub), asyncio.Event(), SystemdNotifier()
    gc.set_threshold(*GC_THRESHOLDS)
    hub.store.pause = lambda: min(len(hub.view[NODES]) * PAUSE_PER_NODE, LONGEST_PAUSE)
    await hub.store.load()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    targets = [target.name for target in setup.targets] if setup else []
    routes = [*api.ROUTES, *tests_api.ROUTES, *api.LeaseApi(hub).routes(), *metrics.routes(targets), *page.ROUTES]
    routes += *inventory_api.ROUTES, *notes_api.ROUTES, *report_api.ROUTES, *report_page.ROUTES
    async with serving(hub, routes), asyncio.TaskGroup() as group:
        loops = [hub.store.run(), hub.heartbeats.run(), housekeeping.run_housekeeping(hub.store, hub.options)]
        loops += [Dispatcher(HubOutboxStore(hub), setup).reconcile()] if setup else []
        tasks = [*map(group.create_task, (*loops, systemd.feed_watchdog()))]
        where = " and ".join(map(str, filter(None, (hub.options.endpoint, hub.options.listen))))
        log.info("listening on %s, with %s", where, hub.store.database.name)
        systemd.notify("READY=1")
        gc.freeze()  # what is loaded by now stays, so no collection need walk it
        await stop.wait()
        signal.alarm(STOP_TIMEOUT)
        with contextlib.suppress(StoreError):  # the database may have been deleted a moment ago
            await hub.store.change(hub.heartbeats.end_lease, wait_for_commit=False)
        for task in tasks:
            task.cancel()

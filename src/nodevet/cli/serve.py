import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from nodevet.agent import feature_file, settings
from nodevet.agent.core import Agent
from nodevet.agent.server import serving
from nodevet.agent.systemd import Systemd
from nodevet.api.endpoint import Endpoint
from nodevet.cli import options
from nodevet.errors import BadInput
from nodevet.host.threads import in_thread
from nodevet.model import one_line

log = logging.getLogger(__name__)


@click.command()
@options.config
@options.endpoint
@options.root
@click.option("--state-dir", type=options.FILE, metavar="DIR", help="Where faults and history are stored.")
@click.option("--debug", is_flag=True, help="Log more, such as the traceback of a check that crashed.")
def serve(
    config: Path | None, endpoint: Endpoint | None, root: Path | None, state_dir: Path | None, debug: bool
) -> int:
    """Run the agent. SIGHUP reloads its configuration."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until we can reload
    stamp = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(format=f"{stamp}%(levelname)s %(message)s")
    logging.getLogger("nodevet").setLevel(logging.DEBUG if debug else logging.INFO)
    load = partial(settings.load, config, endpoint=endpoint, root=root, state_dir=state_dir)
    asyncio.run(_serve(load(), load))
    return 0


async def _serve(first: settings.Settings, load: Callable[[], settings.Settings]) -> None:
    loop, systemd = asyncio.get_running_loop(), Systemd()
    stop, hangup = asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hangup)):
        loop.add_signal_handler(number, event.set)
    agent = Agent(first)
    try:
        await agent.prepare()
        async with serving(agent), asyncio.TaskGroup() as group:
            await agent.start()
            log.info("listening on %s", first.agent.endpoint)
            systemd.notify("READY=1")
            gc.freeze()  # what is loaded by now stays, so no collection need walk it
            duties = agent.attend(), feature_file.keep(agent), _reload(agent, load, hangup, systemd)
            tasks = [*map(group.create_task, (*duties, systemd.feed_watchdog(), systemd.show_status(agent.ledger)))]
            await stop.wait()
            systemd.notify("STOPPING=1")
            for task in tasks:
                task.cancel()
    finally:
        await agent.stop()


async def _reload(agent: Agent, load: Callable[[], settings.Settings], hangup: asyncio.Event, systemd: Systemd) -> None:
    while await hangup.wait():
        hangup.clear()
        systemd.reloading()
        try:
            new = await in_thread(load)
        except Exception as error:  # a plug-in may raise anything, and must not end the agent
            why = one_line(str(error) if isinstance(error, BadInput) else repr(error), 1000)
            agent.ledger.reload_error = why
            await agent.ledger.tell("reload-failed", f"kept the old configuration: {why}")
        else:
            await agent.reload(new)
        systemd.notify("READY=1")

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

import click
from msgspec.structs import replace

from nodevet.agent import feature_file, settings
from nodevet.agent.core import Agent
from nodevet.agent.handle import AgentHandle, Scheduler
from nodevet.agent.job_counter import JobCounter
from nodevet.agent.mirror import Mirror
from nodevet.agent.reloading import Reloader
from nodevet.agent.scheduled_tests import ScheduledTests
from nodevet.agent.server import serving
from nodevet.api import last_good
from nodevet.api.endpoint import Endpoint
from nodevet.api.last_verdict import LastVerdictWriter
from nodevet.cli import options, wiring
from nodevet.cli.log import start_log
from nodevet.config.files import Contents
from nodevet.errors import BadInput
from nodevet.runtime.memory import release_free_memory, release_memory_after
from nodevet.runtime.systemd import SystemdNotifier

STOP_TIMEOUT = 9  # seconds after which a stop that is stuck ends the process; nothing stored is lost by that
Loop = Callable[[], Awaitable[None]]  # runs until it is cancelled
log = logging.getLogger(__name__)


@click.command()
@options.config
@options.endpoint
@options.root
@click.option("--state-dir", type=options.FILE, metavar="DIR", help="Where faults and history are stored.")
@click.option("--node", metavar="NAME", help="The node's name in its scheduler. Default: the short host name.")
@click.option("--debug", is_flag=True, help="Log more, such as the traceback of a check that crashed.")
def serve(
    config: Path | None,
    endpoint: Endpoint | None,
    root: Path | None,
    state_dir: Path | None,
    node: str | None,
    debug: bool,
) -> int:
    """Run the agent. SIGHUP reloads its configuration."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until we can reload
    start_log(debug)
    load = partial(_load, config, {"endpoint": endpoint, "root": root, "state_dir": state_dir, "node": node})
    systemd, tried = SystemdNotifier(), None
    try:
        first = load()
        tried = first.contents
        asyncio.run(_serve(first, config, load, systemd))  # it raises these only while it starts
    except (BadInput, OSError) as error:
        for copy in last_good.find(config, state_dir):
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            with contextlib.suppress(BadInput, OSError):
                if copy != tried:
                    asyncio.run(_serve(load(copy=copy), config, load, systemd, mistake=error))
                    return 0
        raise
    return 0


def _load(
    config: Path | None, overrides: Mapping[str, object], running_as: str = "", copy: Contents | None = None
) -> settings.Settings:
    loaded = settings.read(config, wiring.TABLE_READERS, overrides, copy, running_as)
    if not loaded.notify:
        return loaded
    if loaded.fleet:  # otherwise each node of an incident would send a notification
        log.warning("[notify] is passed over: with [fleet], the hub notifies")
        return loaded
    from nodevet.notify.sending import prepare

    try:
        return replace(loaded, notify_setup=prepare(loaded.notify))
    except BadInput as error:
        if copy is None:
            raise
        log.warning("[notify] is passed over: %s", error)  # its files of secrets are not in the copy
        return loaded


async def _serve(
    first: settings.Settings,
    config: Path | None,
    load: Callable[[str], settings.Settings],
    systemd: SystemdNotifier,
    mistake: Exception | None = None,
) -> None:
    """Runs the agent until a signal stops it. After a `mistake`, `first` is the last good configuration."""
    loop = asyncio.get_running_loop()
    stop, hangup = asyncio.Event(), asyncio.Event()
    for number, event in ((signal.SIGTERM, stop), (signal.SIGINT, stop), (signal.SIGHUP, hangup)):
        loop.add_signal_handler(number, event.set)
    agent = Agent(first)
    mirror = Mirror(agent.ledger, lambda: agent.settings)
    schedulers = agent.holds.schedulers
    counter = JobCounter(agent, lambda: schedulers)
    reloader = Reloader(agent, config, load)
    try:
        await (tests := ScheduledTests(agent, mirror)).new_node.restore_or_hold()
        await agent.prepare()
        async with serving(agent), asyncio.TaskGroup() as group:
            sockets = [each.path for each in (first.agent.endpoint, first.agent.guest_endpoint) if each and each.path]
            agent.ledger.last_verdict = LastVerdictWriter(sockets, config, first.agent.state_dir, first.plan.confined)
            if mistake:
                await reloader.record_failure("started on the last good configuration", mistake)
            await agent.start()
            if not mistake:
                await reloader.save_copy()
            log.info("listening on %s", first.agent.endpoint)
            systemd.notify("READY=1")
            gc.freeze()  # what is loaded by now stays, so no collection need walk it
            release_free_memory()
            loops = (
                agent.follow_record(),
                agent.holds.run(),
                _restart_on_error(tests.run),
                _follow_settings(
                    agent, partial(_scheduler_tables, agent), partial(_scheduler_loops, agent, schedulers)
                ),
                _follow_settings(agent, counter.conditions, counter.loops),
                mirror.run(),
                _repair_once_needed(agent, mirror, schedulers),
                _follow_settings(agent, lambda: agent.settings.notify_setup, partial(_notifier_loops, agent)),
                _follow_settings(agent, lambda: agent.settings.fleet, partial(_hub_loops, agent)),
                feature_file.keep_current(agent),
                _reload_on_hangup(reloader, hangup, systemd),
                reloader.keep_copy(),
                release_memory_after(agent.ledger.next_change),
                systemd.feed_watchdog(),
                systemd.show_status(agent.ledger.verdicts()),
            )
            tasks = [group.create_task(each) for each in loops]
            await stop.wait()
            systemd.notify("STOPPING=1")
            signal.alarm(STOP_TIMEOUT)
            for task in tasks:
                task.cancel()
    finally:
        await agent.stop()


def _scheduler_tables(agent: Agent) -> Mapping[str, object]:
    return {} if agent.withdrawn else agent.settings.schedulers


def _scheduler_loops(agent: Agent, schedulers: list[Scheduler]) -> list[Loop]:
    tables = _scheduler_tables(agent)
    if agent.withdrawn:  # the schedulers stay, only to count their jobs for a hold
        return []
    schedulers[:] = [wiring.integration(name).create(AgentHandle(agent, name), tables[name]) for name in tables]
    return [scheduler.reconcile for scheduler in schedulers]


async def _repair_once_needed(agent: Agent, mirror: Mirror, schedulers: list[Scheduler]) -> None:
    """Loads the repairer only if repair is on, or has been: a reset may have left clients to start again."""
    while not (agent.settings.repair or "repair" in agent.ledger.notes):
        await agent.ledger.next_change().wait()
    from nodevet.agent.repair import Repairer

    await Repairer(agent, mirror, schedulers).run()


def _hub_loops(agent: Agent) -> list[Loop]:
    agent.ask_hub = None
    agent.ask_peers = None
    if not agent.settings.fleet:
        return []
    from nodevet.agent.fleet.link import HubLink

    link = HubLink(agent, agent.settings.fleet)
    agent.ask_hub = link.permit
    agent.ask_peers = link.find_norms
    return [link.reconcile]


def _notifier_loops(agent: Agent) -> list[Loop]:
    if not agent.settings.notify_setup:
        return []
    from nodevet.agent.notices import Notifier

    return [Notifier(agent.ledger, agent.settings.agent.state_dir, agent.settings.notify_setup).reconcile]


async def _follow_settings(agent: Agent, chosen: Callable[[], object], make_loops: Callable[[], list[Loop]]) -> None:
    """Runs the loops, and makes them anew when a reload changes the `chosen` options."""
    while True:
        options = chosen()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(_restart_on_error(loop)) for loop in make_loops()]
            while chosen() == options:
                await agent.ledger.next_change().wait()
            for task in tasks:
                task.cancel()


async def _restart_on_error(loop: Loop) -> None:
    # A problem with a scheduler or the hub, even a bug of ours, must never cost the node its verdict.
    while True:
        try:
            await loop()
        except Exception:
            log.exception("%s failed, and starts again", loop.__module__)
        await asyncio.sleep(10)


async def _reload_on_hangup(reloader: Reloader, hangup: asyncio.Event, systemd: SystemdNotifier) -> None:
    while await hangup.wait():
        hangup.clear()
        systemd.reloading()
        await reloader.reload()
        systemd.notify("READY=1")

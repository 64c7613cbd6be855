"""Applies a new configuration to a running agent, and keeps a copy of the last good one."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nodevet.agent.core import Agent
from nodevet.agent.settings import Settings
from nodevet.api import last_good
from nodevet.errors import BadInput, reason_of
from nodevet.model import one_line
from nodevet.model.text import counted
from nodevet.runtime.threads import in_thread

# The keys of [agent] that the agent reads each time it needs them. Any other key needs a restart.
LIVE_KEYS = (
    "mode",
    "default_checks",
    "boot_grace",
    "operator_group",
    "mirror",
    "volatile_state",
    "nfd_file",
    "history_for",
    "history_events",
)
RESTART_TABLES = ("tls", "metrics")
SAVE_WITHIN = 2.0  # seconds that the agent waits for the copy to be written
log = logging.getLogger(__name__)


class Reloader:
    """Reloads the agent's configuration. `load` reads it, with the checks of the node whose name it is given."""

    def __init__(self, agent: Agent, config: Path | None, load: Callable[[str], Settings]) -> None:
        self._agent = agent
        self._config = config
        self._load = load
        self._started_on = agent.settings.contents
        self._needs_restart: list[str] = []

    async def reload(self) -> None:
        agent, old = self._agent, self._agent.settings
        try:
            new = await in_thread(lambda: self._load(old.agent.node))
        except Exception as error:  # a plug-in may raise anything, and must not end the agent
            await self.record_failure("kept the old configuration", error)
            return
        waiting = keys_needing_restart(old, new)
        options = replace(old.agent, **{key: getattr(new.agent, key) for key in LIVE_KEYS})
        await agent.reconfigure(replace(new, agent=options, **{name: getattr(old, name) for name in RESTART_TABLES}))
        await agent.ledger.remark(reload_error="")
        later = f"a change of {', '.join(waiting)} needs a restart" if waiting else ""
        if waiting != self._needs_restart:
            self._needs_restart = waiting
            await agent.ledger.warn("restart-needed", "")  # withdrawn first, or it would keep its old message
            await agent.ledger.warn("restart-needed", later)
        await self.save_copy()
        done = f"reloaded the configuration, with {counted(len(new.checks), 'check')}"
        await agent.ledger.record_event("reloaded", "; ".join(filter(None, (done, later))))

    async def record_failure(self, outcome: str, error: Exception) -> None:
        # The error may quote the configuration, so it goes only where other users are not shown it.
        why = one_line(str(error) if isinstance(error, BadInput) else repr(error), 1000)
        await self._agent.ledger.remark(reload_error=why)
        await self._agent.ledger.record_event("reload-failed", f"{outcome}: {why}")

    async def keep_copy(self) -> None:
        """Saves the copy again whenever the store is lost, as its whole folder may have been deleted."""
        ledger = self._agent.ledger
        async for event in ledger.events(ledger.journal.published):
            if event.code == "store-corrupt":
                await self.save_copy()

    async def save_copy(self) -> None:
        settings = self._agent.settings
        # A change that waits for a restart may yet fail at it, so then the version that did start is kept too.
        versions = [settings.contents, self._started_on] if self._needs_restart else [settings.contents]
        try:
            async with asyncio.timeout(SAVE_WITHIN):
                await in_thread(lambda: last_good.save(self._config, settings.agent.state_dir, versions))
        except OSError as error:
            why = reason_of(error) or "the disk does not answer"
            log.warning("cannot save a copy of the configuration in %s: %s", settings.agent.state_dir, why)


def keys_needing_restart(old: Settings, new: Settings) -> list[str]:
    """The changed keys that take effect only at a start."""
    keys = [f"agent.{key}" for key in _changed_keys(old.agent, new.agent) if key not in LIVE_KEYS]
    for name in RESTART_TABLES:
        before, after = getattr(old, name), getattr(new, name)
        if before and after:
            keys += [f"{name}.{key}" for key in _changed_keys(before, after)]
        elif before or after:
            keys.append(f"[{name}]")
    return keys


def _changed_keys(old: Struct, new: Struct) -> list[str]:
    return [key for key in old.__struct_fields__ if getattr(old, key) != getattr(new, key)]

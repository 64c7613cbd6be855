"""Applies a new configuration to a running agent."""

from msgspec.structs import replace

from nodevet.agent.core import Agent
from nodevet.agent.settings import Settings

_NEED_A_RESTART = ("endpoint", "listen", "guest_endpoint", "state_dir", "root", "driver_root")


async def reload(agent: Agent, new: Settings) -> None:
    old = agent.settings
    kept = {key: getattr(old.agent, key) for key in _NEED_A_RESTART}
    waiting = [f"agent.{key}" for key, value in kept.items() if getattr(new.agent, key) != value]
    waiting += [table for table in ("tls", "metrics") if getattr(new, table) != getattr(old, table)]
    await agent.reconfigure(replace(new, agent=replace(new.agent, **kept), tls=old.tls, metrics=old.metrics))
    await agent.ledger.remark(reload_error="")
    later = f"; a change of {', '.join(waiting)} needs a restart" if waiting else ""
    await agent.ledger.tell("reloaded", f"reloaded the configuration, with {len(new.checks)} checks{later}")

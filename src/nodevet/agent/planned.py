"""Maintenance that follows what a scheduler shows. It is a lease, so that it lapses if we lose sight of that."""

from datetime import UTC, datetime, timedelta

from nodevet.agent.core import Agent

LEASE = 3600.0  # seconds


async def follow_planned_work(agent: Agent, by: str, reason: str, lease: float = LEASE) -> None:
    """With no reason, there is none. Somebody else's maintenance is left alone."""
    current, now, span = agent.ledger.verdict.maintenance, datetime.now(UTC), timedelta(seconds=lease)
    if current and current.by != by:
        return
    if reason and (not current or current.until - now < span / 2):
        await agent.maintain(now + span, by, reason)
    elif current and not reason:
        await agent.maintain(now, by, "")

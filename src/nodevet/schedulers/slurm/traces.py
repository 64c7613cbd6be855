"""Empty files beside the agent's socket, by which a hook tells the agent, or the next hook, what it did."""

import posix

DRAINED = ".drained"  # a hook saw a bad verdict, and no agent was known to be keeping the drain
REFUSED = ".refused"  # the Prolog last failed at this file's time
BUSY = ".healthcheck"  # locked while a health check works


def time_of(socket: str, trace: str) -> float:
    """When the trace was left, or 0 if there is none."""
    try:
        return posix.stat(socket + trace).st_mtime if socket else 0
    except OSError:
        return 0

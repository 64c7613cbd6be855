"""Empty files beside the agent's socket, by which a hook tells the agent, or the next hook, what it did."""

import posix

DRAINED = ".drained"  # a hook saw a bad verdict, and no agent was known to be keeping the drain
OUR_DRAIN = ".our-drain"  # the node's drain was ours when it was last seen
REFUSED = ".refused"  # the Prolog last failed at this file's time
BUSY = ".healthcheck"  # locked while a health check works
WITHDRAWN = ".withdrawn"  # `nodevet withdraw` ran at this file's time


def time_of(socket: str, trace: str) -> float:
    """When the trace was left, or 0 if there is none."""
    try:
        return posix.stat(socket + trace).st_mtime if socket else 0
    except OSError:
        return 0


def is_withdrawn(socket: str) -> bool:
    """Whether `nodevet withdraw` has run since an agent last made the socket."""
    return time_of(socket, WITHDRAWN) > time_of(socket, "")


def open_file(socket: str, trace: str) -> int:
    import os  # a hook's good case only reads

    if not socket:
        raise FileNotFoundError
    os.makedirs(os.path.dirname(socket) or ".", 0o755, exist_ok=True)
    return os.open(socket + trace, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_CLOEXEC, 0o600)


def leave(socket: str, trace: str) -> None:
    try:
        file = open_file(socket, trace)
    except OSError:
        return
    try:
        posix.utime(file)
    finally:
        posix.close(file)


def erase(socket: str, trace: str) -> None:
    try:  # noqa: SIM105 - contextlib is too slow to load
        posix.unlink(socket and socket + trace)
    except OSError:
        pass

"""The raylet among our descendants, as /proc shows it.

The keeper uses this in Ray's own Python, so it needs only the standard library.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from nodevet.runtime import process_tree

NOT_WORK = (b"ray::IDLE", b"ray::DashboardAgent", b"ray::RuntimeEnvAgent")  # how such processes' titles begin


def find() -> int:
    """The id of the oldest process of that name, or 0. Its children have the name too, between fork and exec."""
    named = []
    for pid in process_tree.descendants():
        with contextlib.suppress(OSError, ValueError):
            if (stat := process_tree.read_stat(pid)).name == b"raylet":
                named.append((stat.start_ticks, pid))
    return min(named)[1] if named else 0


def read_flags(raylet: int) -> dict[str, str]:
    """The values on its command line, by option. Raises `OSError` if it has gone."""
    words = os.fsdecode(Path(f"/proc/{raylet}/cmdline").read_bytes()).split("\0")
    return {word.partition("=")[0]: word.partition("=")[2] for word in words}


@contextlib.contextmanager
def delaying_exit(raylet: int) -> Iterator[None]:
    """Holds the raylet's pipes open. It still ends its tasks, but then waits for its agents' pipes to close.

    That is how Ray 2.61 shuts down. With a Ray that doesn't, or if no pipe opens, this has no effect.
    """
    with contextlib.ExitStack() as pipes:
        with contextlib.suppress(OSError):
            for link in Path(f"/proc/{raylet}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith("pipe:"):
                        pipes.callback(os.close, os.open(link, os.O_WRONLY | os.O_NONBLOCK))
        yield


def has_work(raylet: int, but: list[int]) -> bool:
    """Whether the raylet has a task or an actor, other than in these processes. In doubt, it has.

    Ray shows that in the titles of its processes. Its own account can't tell which tasks hold the resources.
    """
    parents, titles = {}, {}
    for pid in process_tree.descendants():
        with contextlib.suppress(OSError, ValueError):
            parents[pid] = process_tree.read_stat(pid).parent
            titles[pid] = Path(f"/proc/{pid}/cmdline").read_bytes()

    def is_busy(pid: int) -> bool:
        title = titles.get(pid, b"")
        if pid in but or not title or title.startswith(NOT_WORK):
            return False
        # A launcher, such as `uv run`, is as busy as the worker below it.
        below = [child for child, parent in parents.items() if parent == pid]
        return title.startswith(b"ray::") or not below or any(map(is_busy, below))

    return any(is_busy(pid) for pid, parent in parents.items() if parent == raylet)


def is_running(pid: int) -> bool:
    try:
        return not process_tree.read_stat(pid).has_ended
    except (OSError, ValueError):
        return False

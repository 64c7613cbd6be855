"""Writes the node's labels as a file for Node Feature Discovery."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from nodevet.agent.core import Agent
from nodevet.runtime.files import write_atomically
from nodevet.runtime.threads import in_thread
from nodevet.runtime.waiting import set_or_after

EVERY = 30.0  # seconds; a label can change while the verdict doesn't
log = logging.getLogger(__name__)


def write(path: Path, labels: Mapping[str, str]) -> None:
    """Replaces the file atomically, if it differs. NFD ignores the dot file that is written first."""
    text = "".join(f"{key}={value}\n" for key, value in sorted(labels.items()))
    if path.is_file() and path.read_text(errors="replace") == text:
        return
    write_atomically(path, text.encode(), 0o644, concurrent=True)


async def keep_current(agent: Agent) -> None:
    """Keeps `agent.nfd_file` up to date, whenever that is set, until cancelled."""
    last_error = ""
    while True:
        changed, path = agent.ledger.next_change(), agent.settings.agent.nfd_file
        if path and not agent.withdrawn and (labels := agent.known_labels()) is not None:
            try:
                await in_thread(partial(write, path, labels))
                last_error = ""
            except OSError as error:
                if last_error != (last_error := f"cannot write {path}: {error.strerror}"):
                    log.warning("%s", last_error)
        await set_or_after(changed, EVERY if path else None)

"""The labels as a file for Node Feature Discovery."""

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
    """Atomically, and only if it differs. NFD passes over the dot file that it is written to first."""
    text = "".join(f"{key}={value}\n" for key, value in sorted(labels.items()))
    if path.is_file() and path.read_text(errors="replace") == text:
        return
    write_atomically(path, text.encode(), 0o644, concurrent=True)


async def keep(agent: Agent) -> None:
    """For ever, while `agent.nfd_file` is set."""
    complaint = ""
    while True:
        changed, path = agent.ledger.next_change(), agent.settings.agent.nfd_file
        labels = agent.labels()
        if path and (labels or not agent.ledger.record.pending):
            try:
                await in_thread(partial(write, path, labels))
                complaint = ""
            except OSError as error:
                if complaint != (complaint := f"cannot write {path}: {error.strerror}"):
                    log.warning("%s", complaint)
        await set_or_after(changed, EVERY if path else None)

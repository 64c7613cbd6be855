"""Copies the hub's history before it ages out, and samples what each process holds."""

import collections
import contextlib
import itertools
import os
from pathlib import Path

from nodevet.errors import NodevetError


class Watch:
    def __init__(self, site):
        self._site, self._copied = site, collections.Counter()

    def attend(self, stop):
        for turn in itertools.count():
            if stop.wait(5):
                return
            for rig in self._site.rigs:
                self._sample(rig.name, rig.node)
            self._sample("hub", self._site.hub)
            if turn % 3 == 0:  # each copy reads the whole history
                with contextlib.suppress(NodevetError):  # it has been killed
                    self.copy_history()

    def copy_history(self):
        """An event that the hub holds twice is copied twice. Its own events have no id, and are left out."""
        held, earlier = collections.Counter(), {rig.name: rig.earlier_events for rig in self._site.rigs}
        for event in list(self._site.hub.client.history()):
            held[key := (event.node, event.id)] += 1
            if event.id > earlier.get(event.node, 0) and held[key] > self._copied[key]:
                self._copied[key] += 1
                fields = {name: getattr(event, name) for name in ("id", "type", "code", "severity", "message")}
                self._site.record.add("event", event.node, **fields)

    def has(self, node, event):
        return (node, event.id) in self._copied

    def _sample(self, name, owner):
        pid = owner.process.pid
        with contextlib.suppress(OSError, IndexError):  # it has been killed, or a script has just ended
            children = [c for task in Path(f"/proc/{pid}/task").iterdir() for c in _words(task / "children")]
            stores = list(owner.options["state_dir"].glob("*.db*"))  # none with PostgreSQL
            self._site.record.add(
                "sample",
                name,
                pid=pid,
                memory=_memory(pid),
                descriptors=_descriptors(pid),
                children=len(children),
                memory_of_children=sum(map(_memory, children)),
                descriptors_of_children=sum(map(_descriptors, children)),
                store=sum(file.stat().st_size for file in stores) // 1024,
            )


def _memory(pid):
    return int(_words(Path(f"/proc/{pid}/statm"))[1]) * os.sysconf("SC_PAGESIZE") // 1024


def _descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def _words(file):
    return file.read_text().split()

"""What the injector did and saw, by the machine's true clock."""

import json
import threading
import time
from types import SimpleNamespace


class Record:
    def __init__(self, path):
        self._file, self._lock = path.open("w", buffering=1), threading.Lock()

    def add(self, what, node="", **fields):
        with self._lock:
            self._file.write(json.dumps({"time": time.time(), "what": what, "node": node, **fields}) + "\n")


def read(path):
    return [SimpleNamespace(**json.loads(line)) for line in path.read_text().splitlines()]

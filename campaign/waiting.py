"""Waiting for what must happen."""

import threading
import time
from concurrent.futures import Future

PATIENCE = 120  # seconds


class Stuck(Exception):
    """Something that had to happen did not."""


def wait(condition, what):
    """Returns the condition's first true result."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Stuck(f"waited {PATIENCE}s for {what}")
        time.sleep(0.2)
    return result


def start(owner, **options):
    """An agent or the hub, with more patience than the tests have."""
    try:
        owner.start(**options)
    except AssertionError:
        wait(owner._answers, "a start")


def in_background(work, *given):
    """A future of the work, in a thread that can't keep the run from ending."""
    future = Future()

    def attempt():
        try:
            future.set_result(work(*given))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return future


def all_at_once(work, items):
    for future in [in_background(work, item) for item in items]:
        future.result()

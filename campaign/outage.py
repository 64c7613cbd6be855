"""One, two or three faults on a node, from the first injection to the last mending."""

import itertools
import time
from collections.abc import Callable, Generator
from typing import NamedTuple

from campaign.faults import Expected
from campaign.waiting import wait

serials = itertools.count(1)


class OpenFault(NamedTuple):
    kind: Callable
    serial: int
    expected: Expected
    course: Generator


class Outage:
    def __init__(self, rig, dice, kinds):
        self.rig, self.dice, self.kinds = rig, dice, kinds
        self.faults = []
        self._serial = next(serials)
        self._hurts_jobs = True

    def inject(self, *, counted=True):
        """Without `counted`, the faults are part of another injection."""
        for kind in self.kinds:
            serial, began = next(serials), time.time()
            if counted:
                self.rig.note("injected", kind=kind.__name__, serial=serial)
            course = kind(self.rig, self.dice, serial, lambda serial=serial: self._note_mended(serial))
            self.faults.append(OpenFault(kind, serial, expected := next(course), course))
            about = {"kind": kind.__name__, "code": expected.code, "reason": expected.reason}
            self.rig.note("broken", serial=serial, outage=self._serial, injected=began, **about)
            self.hurt_jobs(self._hurts_jobs)

    def hurt_jobs(self, hurts):
        """Whether the faults make jobs fail. No guard saves a job from a fault that the site has overridden."""
        self._hurts_jobs = hurts
        if hurts and self.faults:
            self.rig.broken.touch()
        else:
            self.rig.broken.unlink(missing_ok=True)

    def await_faults(self):
        codes = {fault.expected.code for fault in self.faults}
        wait(lambda: codes <= (self.rig.codes() or set()), f"the faults {', '.join(sorted(codes))}")

    def fade(self):
        """Leaves the agent's memory as the only trace of those faults that can stop showing."""
        for fault in self.faults:
            fault.expected.fade()

    def await_drain(self):
        self.await_faults()
        wait(self.rig.is_out, "a drain")

    def mend(self):
        """One fault after another, in any order."""
        for fault in self.dice.sample(self.faults, len(self.faults)):
            time.sleep(self.dice.uniform(0.5, 1.5))
            next(fault.course, None)
            code = fault.expected.code
            wait(lambda code=code: code not in (self.rig.codes() or ()), f"{code} to clear")

    def _note_mended(self, serial):
        fault, codes = next(each for each in self.faults if each.serial == serial), self.rig.codes()
        self.faults.remove(fault)
        self.hurt_jobs(True)
        self.rig.note("mended", serial=serial, cleared=codes is not None and fault.expected.code not in codes)

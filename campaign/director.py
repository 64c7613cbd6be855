"""Draws each node's injections from the seed, and carries them out one episode after another."""

import contextlib
import itertools
import random
import time
import traceback
from typing import NamedTuple

from campaign import faults, lookalikes, upsets
from campaign.site import Stuck, wait

_serials = itertools.count(1)


class Episode(NamedTuple):
    lookalikes: list
    fault: object
    upset: object
    early: bool  # the upset comes before the fault


def _fits(fault, upset):
    if fault in faults.REPAIRED:  # an operator's drain holds a repair off, and a reboot would be one
        return upset not in (upsets.operator_drain, upsets.operator_reboot, upsets.kill_children)
    return True


def _deck(dice, cards):
    """Every card once, before any comes again."""
    while True:
        yield from dice.sample(cards, len(cards))


def episodes(dice, spared=()):
    """For ever, with none of the `spared` faults and upsets."""
    kinds = [kind for kind in (*faults.QUICK * 2, *faults.REPAIRED * 2, *faults.SLOW) if kind not in spared]
    harmless = _deck(dice, lookalikes.ALL)
    for fault in _deck(dice, kinds):
        upset = dice.choice([each for each in upsets.ALL if each not in spared and _fits(fault, each)])
        yield Episode([next(harmless), next(harmless)], fault, upset, upset in upsets.BEFORE and dice.random() < 0.5)


def tour(dice):
    """The short form: for each of four nodes, episodes that between them have most upsets and every look-alike."""
    harmless = _deck(dice, lookalikes.ALL)
    plans = [
        [(faults.gpu_worn, upsets.kill_children, False), (faults.mount_missing, upsets.operator_drain, True)],
        [(faults.gpu_off_the_bus, upsets.cut_off_hub, True)],
        [(faults.gpu_needs_reset, upsets.kill_hub, True), (faults.script_status, upsets.full_disk, True)],
        [(faults.flapping, upsets.clock_jump, False), (faults.gpu_link_down, upsets.kill_agent, True)],
    ]
    return [[Episode([next(harmless), next(harmless)], *step) for step in plan] for plan in plans]


def direct(rig, plan, seed):
    """A node that gets stuck is left as it is, for the judges and for whoever looks into it."""
    rig.stuck = True
    try:
        for number, episode in enumerate(plan):
            _play(rig, episode, random.Random(f"{seed} {rig.name} {number}"))
        rig.stuck = False
    except Stuck as stuck:
        rig.note("stuck", why=f"{stuck}; {rig.describe()}")
    except Exception:
        rig.note("stuck", why=traceback.format_exc())


def _play(rig, episode, dice):
    for lookalike in episode.lookalikes:
        rig.note("injected", group="look-alike", kind=lookalike.__name__, serial=(serial := next(_serials)))
        lookalike(rig, dice, serial)
        rig.node.client.run()
        time.sleep(dice.uniform(0.2, 0.8))
        rig.noise.mend()
        rig.node.client.run(["noise"])
    if episode.fault in faults.REPAIRED:
        rig.age()
    with contextlib.ExitStack() as lasting:
        _fault(rig, episode, dice, lasting)
    wait(lambda: not rig.is_out(), "the node to be in service")
    rig.note("back")


def _fault(rig, episode, dice, lasting):
    serial, upset = next(_serials), episode.upset

    def begin_upset():
        rig.note("injected", group="upset", kind=upset.__name__)
        (lasting if upset is upsets.operator_drain else brief).enter_context(upset(rig, dice))

    def mended():
        codes = rig.codes()
        rig.broken.unlink()
        rig.note("mended", serial=serial, cleared=codes is not None and expected.code not in codes)

    def noticed():
        wait(lambda: expected.code in (rig.codes() or ()), f"the fault {expected.code}")
        wait(rig.is_out, "a drain")

    # Flapping takes time, and needs an agent and a node in service.
    early = episode.early and episode.fault is not faults.flapping
    with contextlib.ExitStack() as brief:
        if early:
            begin_upset()
        rig.note("injected", group="fault", kind=episode.fault.__name__, serial=serial)
        course = episode.fault(rig, dice, serial, mended)
        expected = next(course)
        rig.note("broken", serial=serial, **expected._asdict())
        rig.broken.touch()
        if not early:
            noticed()
            begin_upset()
    noticed()
    # A clock that was set back makes old repairs recent, and a reboot that a kill cut short is retried after an hour.
    if episode.fault in faults.REPAIRED and upset in (upsets.clock_jump, upsets.kill_agent):
        rig.age()
    time.sleep(dice.uniform(0.5, 2))
    next(course, None)
    wait(lambda: expected.code not in (rig.codes() or ()), f"{expected.code} to clear")

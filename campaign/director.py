"""Carries out a node's episodes, one after another."""

import contextlib
import random
import time
import traceback

from campaign import changes, faults, upsets
from campaign.outage import Outage, serials
from campaign.waiting import Stuck


def direct(rig, plan, seed):
    """The plan's episodes are numbered. A node that gets stuck is left as it is, for whoever looks into it."""
    try:
        for number, episode in plan:
            _play(rig, episode, random.Random(f"{seed} {rig.name} {number}"))
    except Exception as error:
        rig.stuck = True
        rig.note("stuck", why=f"{error}; {rig.describe()}" if isinstance(error, Stuck) else traceback.format_exc())


def _play(rig, episode, dice):
    if episode.hold:
        rig.note("injected", kind=episode.hold.__name__)
        episode.hold(rig, dice)
        _await_return(rig)
    for lookalike in episode.lookalikes[:2]:
        _look_alike(rig, lookalike, dice)
    if episode.two_nodes:
        rig.site.jobs.start_on_two_nodes(rig)
    with contextlib.ExitStack() as lasting:
        _break_and_mend(rig, episode, dice, lasting)
    _await_return(rig)


def _look_alike(rig, lookalike, dice, checks=()):
    """Those checks run after it, or all."""
    rig.note("injected", kind=lookalike.__name__, serial=(serial := next(serials)))
    lookalike(rig, dice, serial)
    rig.node.client.run(map(rig.node.name_of, checks))
    time.sleep(dice.uniform(0.2, 0.8))
    rig.noise.mend()
    rig.run_check("noise")


def _await_return(rig):
    rig.await_service()
    rig.note("back")


def _break_and_mend(rig, episode, dice, lasting):
    outage, upset, starts = Outage(rig, dice, episode.faults), episode.upset, rig.node.starts
    repaired = not faults.REPAIRED.isdisjoint(episode.faults)

    def begin_upset():
        rig.note("injected", kind=upset.__name__)
        (lasting if upset is upsets.operator_drain else brief).enter_context(upset(rig, dice, outage))

    if repaired or dice.random() < 0.5:  # or each fault that returns would double its passes, up to 32
        rig.age()
    with contextlib.ExitStack() as brief:
        if episode.early:
            begin_upset()
        outage.inject()
        if not episode.early:
            outage.await_drain()
            if upset in changes.ALL:
                outage.fade()
            begin_upset()
    outage.await_drain()
    # A clock that was set back makes old repairs recent, and a reboot that a kill cut short is retried after an hour.
    if repaired and (upset is upsets.clock_jump or rig.node.starts != starts):
        rig.age()
    for lookalike in episode.lookalikes[2:]:
        _look_alike(rig, lookalike, dice, ("noise", "kernel", "gpu"))  # another check may hang now
    outage.mend()

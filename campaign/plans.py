"""Draws each node's episodes from the seed."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from campaign import changes, faults, fleet, holds, kinds, lookalikes, storms, upsets

# The soak needs processes that live through it: two agents, the first one's children, and later the hub.
ENDS_AN_AGENT = {upsets.kill_agent, upsets.kill_on_full_disk, upsets.operator_reboot}
ENDS_AN_AGENT |= {faults.gpu_off_the_bus, holds.killed_test}
ENDS_CHILDREN = {upsets.kill_children}
NEEDS_OPEN_FAULTS = {upsets.kill_children, upsets.operator_reboot}
NEEDS_OPEN_FAULTS |= {changes.ignore_code, changes.disable_check, changes.clear_too_soon}


class Episode(NamedTuple):
    lookalikes: list  # two come before the faults, and any others while those are open
    faults: list
    upset: Callable  # or a change
    early: bool = False  # the upset comes before the faults
    hold: Callable | None = None
    two_nodes: bool = False  # a job on two nodes begins here first


def _go_together(one, other):
    both = {one, other}
    if faults.flapping in both or set(faults.CHECKS[one]) & set(faults.CHECKS[other]):
        return False  # flapping needs a node in service
    return not (both & faults.REPAIRED and both & faults.BY_OPERATOR)  # no repair while an operator is needed


def _fits(chosen, upset, early):
    chosen = set(chosen)
    if early and (upset in NEEDS_OPEN_FAULTS or faults.flapping in chosen):
        return False
    if upset is upsets.kill_agent:
        return not (early and faults.operator_report in chosen)
    if upset in (upsets.operator_drain, upsets.operator_reboot, upsets.kill_children):
        return not chosen & faults.REPAIRED  # an operator's drain holds a repair off, and a reboot would be one
    if upset is changes.clear_too_soon:
        return bool(chosen & faults.POLLED) and not chosen & faults.SLOW
    if upset in changes.OVERRIDES:
        # A hang holds each Prolog up, a repair that has begun keeps its hold, and a report has no check to override.
        unfit = faults.SLOW | (set() if early else faults.REPAIRED)
        return not chosen & (unfit if upset is changes.observe else unfit | {faults.operator_report})
    return True


def _deck(dice, cards):
    """Every card once, before any comes again."""
    while True:
        yield from dice.sample(cards, len(cards))


def _allowed(cards, setup, spared=()):
    named = [card for card in cards if card.__name__ in setup.only]
    return [card for card in named or cards if card not in spared]


def _spared(rig, setup):
    spared = set() if setup.database == "postgres" else {upsets.stop_database}
    spared |= kinds.NEW if rig.old else set()
    spared |= ENDS_AN_AGENT if rig.long_lived else set()
    return spared | (ENDS_CHILDREN if rig.long_lived and rig.name == "n1" else set())


def episodes(dice, rig, setup):
    """For ever. What is slow or heavy comes half as often."""
    spared = _spared(rig, setup)
    quick = [kind for kind in faults.ALL if kind not in faults.SLOW | faults.STORMY]
    breaking = _allowed([*faults.ALL, *quick], setup, spared)
    upsetting = _allowed([*upsets.ALL, *changes.ALL], setup, spared)
    harmless = _deck(dice, _allowed([*lookalikes.ALL * 2, *storms.ALL], setup, spared))
    holding = _deck(dice, _allowed(holds.ALL, setup))
    used = Counter()
    always_holds = any(hold.__name__ in setup.only for hold in holds.ALL)
    for first in _deck(dice, breaking):
        chosen, wanted = [first], 1 if rig.old else dice.choice([1, 1, 2, 3])
        for other in dice.sample(breaking, len(breaking)):
            if len(chosen) < wanted and all(_go_together(other, each) for each in chosen):
                chosen.append(other)
        fitting = [(upset, early) for upset in upsetting for early in (False, True) if _fits(chosen, upset, early)]
        dice.shuffle(fitting)
        upset, early = min(fitting, key=lambda pair: used[pair[0]], default=(upsets.cut_off_hub, False))
        used[upset] += 1  # the rarest goes first, as some fit only a few faults
        hold = next(holding) if always_holds or dice.random() < 0.2 else None
        lookalike_kinds = [next(harmless) for _ in range(2 * len(chosen))]
        two_nodes = dice.random() < setup.two_nodes and setup.nodes - setup.old > 1 and not rig.old
        yield Episode(lookalike_kinds, chosen, upset, early, None if hold in spared else hold, two_nodes)


def on_all_nodes(dice, setup):
    """For ever. One node can have no incident."""
    return _deck(dice, _allowed(fleet.ALL, setup) if setup.nodes > 1 else [fleet.misfire])


def tour(dice):
    """The short form: for each of four nodes, episodes that between them have some of each group."""
    harmless = _deck(dice, lookalikes.ALL)
    three = [faults.fault_in_log_storm, faults.mount_read_only, faults.script_finding]
    plans = [
        [([faults.gpu_worn], upsets.kill_children), ([faults.mount_missing], upsets.operator_drain, True)],
        [([faults.gpu_off_the_bus], upsets.cut_off_hub, True), (three, changes.rename)],
        [
            ([faults.gpu_needs_reset], upsets.kill_hub, True),
            ([faults.script_status, faults.operator_report], upsets.kill_on_full_disk, True),
            ([faults.disk_damage], changes.observe),
        ],
        [
            ([faults.flapping], upsets.clock_jump),
            ([faults.gpu_link_down], upsets.kill_agent, True, holds.operator_test),
        ],
    ]
    return [[Episode([next(harmless), next(harmless)], *step) for step in plan] for plan in plans]

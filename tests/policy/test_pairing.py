"""The search in pairs, on simulated allocations."""

import random

import pytest
from simulated_pairs import SPEED, Fabric

from nodevet.policy.pairing import count_healthy_rounds, decide
from nodevet.policy.pairing_trials import PairOutcome, Trial

HUNG, WRONG, MEASURED = PairOutcome.HUNG, PairOutcome.WRONG, PairOutcome.MEASURED
FAULTS = 0.5, HUNG, WRONG, PairOutcome.UNCONNECTED


def found(fabric):
    """The nodes by number, the switches, the number of paths, and whether anything is undecided."""
    decision = fabric.search()
    assert not decision.next_pairs
    nodes = sorted(map(fabric.nodes.index, decision.nodes))
    return nodes, sorted(decision.switches), len(decision.paths), bool(decision.undecided)


@pytest.mark.parametrize("fault", [0.8, *FAULTS])
@pytest.mark.parametrize("leaf_size", [0, 7, 8])
def test_one_bad_node_of_64_is_named_in_two_rounds(fault, leaf_size):
    for bad in (0, 6, 37, 63):
        fabric = Fabric(64, {bad: fault}, leaf_size=leaf_size, noise=0.02, seed=bad)
        assert found(fabric) == ([bad], [], 0, False)
        assert fabric.named_in == {fabric.nodes[bad]: 2}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("count", range(3, 12))
def test_a_bad_node_is_named_wherever_it_stands_among_few(count, fault):
    for bad in range(count):
        assert found(Fabric(count, {bad: fault}, noise=0.01, leaf_size=bad % 4)) == ([bad], [], 0, False)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("count", "bad"), [(4, [0, 1]), (4, [0, 2]), (5, [0, 2]), (8, [0, 1, 4]), (64, [8, 9])])
def test_two_bad_nodes_are_both_named_and_neither_clears_the_other(count, bad, fault):
    assert found(Fabric(count, dict.fromkeys(bad, fault), noise=0.01)) == (bad, [], 0, False)


@pytest.mark.parametrize(("count", "many"), [(64, 6), (64, 20), (1024, 100)])
def test_many_bad_nodes_are_all_named(count, many):
    bad = sorted(random.Random(1).sample(range(count), many))
    fabric = Fabric(count, dict.fromkeys(bad, 0.5), noise=0.02)
    assert found(fabric) == (bad, [], 0, False) and fabric.rounds <= 4


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("count", "path"), [(3, (0, 1)), (3, (0, 2)), (3, (1, 2)), (4, (1, 3)), (64, (10, 11))])
def test_a_bad_path_convicts_neither_of_its_nodes(count, path, fault):
    assert found(Fabric(count, {path: fault}, noise=0.01)) == ([], [], 1, False)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("part", ["s1", "up:s1"])
@pytest.mark.parametrize(("count", "leaf_size"), [(6, 2), (9, 3), (64, 8), (61, 7)])
def test_a_bad_switch_is_one_fault_that_names_no_node(count, leaf_size, part, fault):
    assert found(Fabric(count, {part: fault}, leaf_size=leaf_size, noise=0.01)) == ([], ["s1"], 0, False)


def test_two_switches_cannot_be_told_apart():
    nodes, switches, paths, _ = found(Fabric(8, {"up:s0": 0.5}, leaf_size=4))
    assert (nodes, switches) == ([], []) and paths


def test_a_bad_node_is_found_beside_a_bad_switch():
    assert found(Fabric(64, {"up:s1": 0.5, 40: 0.5}, leaf_size=8, noise=0.01)) == ([40], ["s1"], 0, False)


@pytest.mark.parametrize(("count", "bad"), [(2, [0]), (3, [0, 1]), (4, [0, 1, 2]), (64, range(64))])
def test_with_no_good_pair_it_is_undecided(count, bad):
    fabric = Fabric(count, dict.fromkeys(bad, HUNG))
    assert found(fabric) == ([], [], 0, True) and fabric.rounds <= 3


def test_two_nodes_have_no_speed_to_be_compared_with():
    decision = Fabric(2, {0: 0.1}).search()
    assert decision.is_clean and decision.expected is None and len(decision.cleared) == 2


@pytest.mark.parametrize("count", [3, 4, 5, 8, 17, 64])
def test_healthy_noise_names_nothing(count):
    for seed in range(40):
        fabric = Fabric(count, noise=0.02, spread=0.015, leaf_size=seed % 5, seed=seed)
        decision = fabric.search()
        assert decision.is_clean and decision.cleared == set(fabric.nodes)


def test_one_lucky_run_makes_no_node_slow():
    lucky = [Trial(("a", "b"), MEASURED, 1.15 * SPEED)]
    while pairs := (decision := decide("abc", lucky)).next_pairs:
        lucky += [Trial(pair, MEASURED, SPEED) for pair in pairs]
    assert decision.is_clean


def test_a_run_that_other_work_held_up_is_judged_by_its_peak():
    trials = [
        Trial(("a", "b"), MEASURED, 100, 120),
        Trial(("a", "c"), MEASURED, 20, 99),
        Trial(("b", "c"), MEASURED, 9, 99),
    ]
    decision = decide("abc", trials)
    assert decision.is_clean and not decision.next_pairs


def test_a_wrong_answer_that_never_returns_is_not_forgotten():
    fabric = Fabric(8)
    trials = [
        Trial(pair, WRONG) if at == 0 else fabric.run(pair)
        for at, pair in enumerate(decide(fabric.nodes, []).next_pairs)
    ]
    while pairs := (decision := decide(fabric.nodes, trials)).next_pairs:
        trials += map(fabric.run, pairs)
    assert (decision.nodes, decision.undecided) == ({}, trials[:1])


def test_a_node_that_is_wrong_only_now_and_then_is_named():
    right = [Trial(pair, MEASURED, SPEED) for pair in (("a", "d"), ("b", "c"))]
    assert list(decide("abcd", [*right, Trial(("a", "b"), WRONG), Trial(("a", "c"), WRONG)]).nodes) == ["a"]


def test_a_healthy_allocation_takes_at_most_three_rounds():
    fabrics = [Fabric(count, leaf_size=size) for count in range(1, 34) for size in (0, 1, 2, 3, 5, 8)]
    assert max(count_healthy_rounds(each.nodes, each.leaves) for each in fabrics) == 3
    assert count_healthy_rounds(Fabric(64).nodes) == 1

"""Which faults may end running jobs, and what a scheduler's reservation admits."""

from datetime import timedelta

import pytest
from timeline import GPU0, Node, fail, ok, terms

from nodevet import policy


def evicts(node):
    return bool(policy.evictions(node.verdict))


@pytest.mark.parametrize(
    ("remedy", "options", "expected"),
    [
        ("investigate", {}, False),
        ("investigate", {"evict": True}, True),
        ("reset_gpu", {}, True),
        ("reboot", {}, True),
        ("replace", {}, True),
        ("reboot", {"shared": True, "evict": True}, False),
    ],
)
def test_only_hardware_or_the_checks_own_word_evicts(remedy, options, expected):
    node = Node(probe=terms(**options))
    node.sees("probe", fail(GPU0, remedy=remedy))
    assert (node.may_start(), evicts(node)) == (False, expected)


def test_a_reload_changes_whether_an_open_fault_evicts():
    node = Node(probe=terms())
    node.sees("probe", fail())
    node.reloads(probe=terms(evict=True))
    assert evicts(node)
    node.reloads(probe=terms())
    assert not evicts(node)


@pytest.mark.parametrize("spare", [lambda node: node.silences("probe", 60), lambda node: node.maintains(60)])
def test_nothing_is_evicted_under_a_silence_or_in_maintenance(spare):
    node = Node(probe=terms())
    node.sees("probe", fail(remedy="reboot"))
    spare(node)
    assert not evicts(node)


@pytest.mark.parametrize("broken", [False, True])
def test_a_reservation_admits_jobs_to_a_good_node_which_is_checked_afterwards(broken):
    node = Node(probe=terms())
    node.sees("probe", fail() if broken else ok())
    node.apply(policy.maintain, node.now.time + timedelta(seconds=60), "slurm", "a reservation", True)
    assert node.may_start() is not broken
    node.at(61).waits()
    assert not node.may_start()
    node.sees("probe", ok())
    assert node.may_start()

from datetime import timedelta

import pytest
from timeline import START, Node, fail, ok, terms

from nodevet.policy.blame import blame


def culprit(node, since, until):
    span = (START + timedelta(seconds=second) for second in (since, until))
    return blame(node.record, node.plan, node.verdict, *span, None).culprit


@pytest.mark.parametrize(
    ("since", "until", "expected"),
    [(0, 99, "job"), (0, 100, "node"), (150, 160, "node"), (199, 300, "node"), (200, 300, "job"), (-5, 50, "unknown")],
)
def test_only_an_overlap_counts(since, until, expected):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    assert culprit(node, since, until) == expected


def test_a_shared_fault_is_told_apart_and_a_silenced_one_does_not_count():
    node = Node(nfs=terms(shared=True))
    node.at(0).sees("nfs", fail())
    node.at(100).silences("nfs", 1000)
    assert (culprit(node, 0, 50), culprit(node, 100, 200)) == ("shared", "job")


def test_it_cannot_tell_across_a_reboot_or_beyond_its_memory():
    node = Node()
    node.at(0).waits()
    node.at(100).reboots()
    assert (culprit(node, 50, 150), culprit(node, 10, 50)) == ("unknown", "job")
    for second in range(200, 500, 2):
        node.at(second).reports(fail())
        node.at(second + 1).clears()
    assert culprit(node, 210, 220) == "unknown"

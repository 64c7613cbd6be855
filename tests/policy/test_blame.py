from datetime import timedelta

import pytest
from timeline import START, Node, fail, ok, terms

from nodevet.policy.blame import blame


def culprit(node, since, until):
    """By the node's wall clock, as it is set now."""
    span = (START + timedelta(seconds=second + node.skew) for second in (since, until))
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


@pytest.mark.parametrize("skews", [[-90], [-400 * 86400], [90], [3600, 0], [-3600, 0]])
def test_a_clock_that_is_set_changes_no_blame(skews):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    for skew in skews:
        node.skew = skew
        node.at(300).restarts()
    assert [culprit(node, since, since + 40) for since in (10, 180, 210)] == ["job", "node", "job"]


@pytest.mark.parametrize("skews", [[-50 * 365 * 86400], [-250], [250], [0, 3600]])
def test_a_later_boots_clock_leaves_earlier_faults_where_they_were(skews):
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    node.skew = skews[0]
    node.at(300).reboots()
    for skew in [*skews[1:], 0]:
        node.skew = skew
        node.at(500).sees("disk", ok())
    assert [culprit(node, since, since + 40) for since in (10, 180, 350)] == ["job", "node", "job"]


def test_a_fault_of_a_boot_whose_clock_was_ahead_overlaps_no_later_job():
    node = Node(disk=terms())
    node.at(0).sees("disk", ok())
    node.skew = 86400
    node.at(100).sees("disk", fail())
    node.at(200).sees("disk", ok())
    node.skew = 0
    node.at(300).reboots()
    node.at(400).sees("disk", ok())
    since = START + timedelta(seconds=350)
    assert blame(node.record, node.plan, node.verdict, since, None, None).culprit == "job"

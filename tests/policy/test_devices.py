"""Whose a line is, when it is read before the first poll of a boot."""

import pytest
from timeline import GPU0, GPU1, Node, fail, logged, ok, terms


@pytest.fixture
def node():
    node = Node(kernel=terms(source="kmsg"), gpu=terms(source="nvml"))
    polls(node, "GPU-a", "GPU-b")
    return node


def polls(node, first, second):
    """Returns the faults' slots and devices."""
    for _ in range(2):
        node.sees("kernel", ok())
        node.at(node.second + 30).sees("gpu", ok(GPU0, uuid=first), ok(GPU1, uuid=second))
    return {(fault.subject, fault.uuid) for fault in node.verdict.faults}


def wears_out(node, slot):
    node.sees("kernel", logged(node, fail(slot, "xid-64", "replace")))


def test_a_bad_gpu_that_complains_in_its_new_slot_condemns_no_other(node):
    wears_out(node, GPU0)
    node.reboots()
    wears_out(node, GPU1)
    assert polls(node, "GPU-b", "GPU-a") == {(GPU1, "GPU-a")}


@pytest.mark.parametrize("old_one_was_bad", [False, True])
def test_a_new_gpu_that_fails_before_it_is_seen_keeps_its_fault(node, old_one_was_bad):
    if old_one_was_bad:
        wears_out(node, GPU0)
    node.reboots()
    wears_out(node, GPU0)
    node.reboots()
    assert polls(node, "GPU-c", "GPU-b") == {(GPU0, "GPU-c")}
    node.reboots()
    assert polls(node, "GPU-b", "GPU-a") == ({(GPU1, "GPU-a")} if old_one_was_bad else set())

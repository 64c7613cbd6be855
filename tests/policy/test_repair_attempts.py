"""Which resets count towards a reboot."""

import msgspec
import pytest
from timeline import GPU0, Node, fail, terms

from nodevet.model import Remedy
from nodevet.policy import repairs
from nodevet.policy.record import RepairAttempt

BOTH = [Remedy.RESET_GPU, Remedy.REBOOT]


@pytest.fixture
def node():
    node = Node(gpu=terms())
    node.sees("gpu", fail(GPU0, remedy="reset_gpu"))
    return node


def due(node):
    return repairs.next_repair(node.record, node.verdict, node.now, BOTH)


def begin(node, second):
    attempt = due(node.at(second))
    node.record = repairs.begin(node.record, node.plan, node.now, attempt).record
    return attempt


def test_no_reboot_is_ahead_until_the_second_reset_has_failed(node):
    for second in (10, 20):
        attempt = begin(node, second)
        assert not repairs.reboot_ahead(node.record, node.verdict, node.now, BOTH)
        node.record = repairs.finish(node.record, node.plan, node.now, attempt, "Unknown Error").record
    assert repairs.reboot_ahead(node.record, node.verdict, node.now, BOTH)


def test_refusals_leave_nothing_in_the_record(node):
    for second in (10, 20, 30):
        attempt = begin(node, second)
        node.record = repairs.cancel(node.record, node.plan, node.now, attempt, None).record
    assert not node.record.attempts and due(node).remedy is Remedy.RESET_GPU


def test_a_reset_that_was_cut_short_counts_only_if_the_node_went_down(node):
    begin(node, 10)
    begin(node, 20)
    assert due(node).remedy is Remedy.RESET_GPU
    node.record.attempts = tuple(msgspec.structs.replace(each, boot_id="earlier") for each in node.record.attempts)
    assert due(node).remedy is Remedy.REBOOT


def test_the_resets_that_the_first_release_stored_may_have_been_refused(node):
    stored = {key: value for key, value in msgspec.to_builtins(due(node)).items() if key != "stage"}
    node.record.attempts = (msgspec.convert(stored, RepairAttempt),) * 2
    assert due(node).remedy is Remedy.RESET_GPU

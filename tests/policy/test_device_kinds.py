"""A new kind of device is one entry in the table. What its faults do follows from its abilities."""

import re

import pytest
from timeline import GPU0, Node, deep, fail, logged, ok, terms

from nodevet.errors import BadInput
from nodevet.model import DEVICE_KINDS, Abilities, DeviceKind, Remedy
from nodevet.policy import repairs

NPU0, NPU1 = "npu:bay0", "npu:bay1"
EVERYTHING = Abilities(allocatable=True, resettable=True, identifiable=True)


@pytest.fixture
def node_with(monkeypatch):
    def make(abilities=EVERYTHING, **checks):
        kind = DeviceKind("NPU", re.compile(r"bay[0-9]"), "its bay, as in npu:bay0", abilities)
        monkeypatch.setitem(DEVICE_KINDS, "npu", kind)
        node = Node(npu=terms(), **checks)
        node.sees("npu", ok(NPU0, uuid="NPU-a"), ok(NPU1, uuid="NPU-b"))
        return node

    return make


def test_the_fault_of_an_allocatable_device_stops_only_the_work_that_may_use_it(node_with):
    node = node_with()
    node.sees("npu", fail(NPU0), ok(NPU1))
    assert node.fault.scope == "device" and node.verdict.gpus == ()
    assert node.may_start([NPU1]) and not node.may_start([NPU0])
    assert not node.may_start([GPU0]), "a job that names only its GPUs may hold any NPU"


def test_the_fault_of_any_other_device_is_the_nodes(node_with):
    node = node_with(EVERYTHING._replace(allocatable=False))
    node.sees("npu", fail(NPU0), ok(NPU1))
    assert node.fault.scope == "node" and not node.may_start([NPU1])


@pytest.mark.parametrize(("allocatable", "still_open"), [(True, {NPU1}), (False, {NPU0, NPU1})])
def test_only_an_allocatable_device_is_verified_apart_from_its_siblings(node_with, allocatable, still_open):
    node = node_with(EVERYTHING._replace(allocatable=allocatable), diag=deep())
    node.sees("npu", fail(NPU0, remedy="reset_gpu"), ok(NPU1))
    node.sees("npu", ok(NPU0, reset=True), ok(NPU1))
    node.sees("diag", ok(NPU0), fail(NPU1))
    assert {fault.subject for fault in node.verdict.faults} == still_open


@pytest.mark.parametrize("resettable", [True, False])
def test_only_a_resettable_device_is_reset(node_with, resettable):
    node = node_with(EVERYTHING._replace(resettable=resettable))
    node.sees("npu", fail(NPU0, remedy="reset_gpu"), ok(NPU1))
    step = repairs.next_repair(node.record, node.verdict, node.now, [Remedy.RESET_GPU])
    if resettable:
        assert (step.remedy, step.subject) == ("reset_gpu", NPU0)
        assert node.fault.recovery.startswith("a reset of the NPU")
    else:
        assert step == repairs.GivenUp("npu:bay0 could not be reset, and repair.reboot is off")


def test_a_replacement_mends_the_slot_and_the_worn_device_keeps_its_fault(node_with):
    node = node_with(kernel=terms())
    node.sees("kernel", logged(node, fail(NPU0, "worn", "replace")))
    assert node.fault.clears_on == "replacement"
    node.sees("npu", ok(NPU0, uuid="NPU-c"), ok(NPU1, uuid="NPU-b"))
    assert not node.verdict.faults
    node.sees("npu", ok(NPU0, uuid="NPU-c"), ok(NPU1, uuid="NPU-a"))
    assert (node.fault.subject, node.fault.uuid) == (NPU1, "NPU-a")


@pytest.mark.parametrize(("identifiable", "state"), [(True, "unhealthy"), (False, "healthy")])
def test_an_identifiable_device_has_not_passed_by_vanishing(node_with, identifiable, state):
    node = node_with(EVERYTHING._replace(identifiable=identifiable))
    node.sees("npu", fail(NPU0), ok(NPU1))
    assert node.at(30).sees("npu", ok(NPU1, uuid="NPU-b")) == state


def test_an_operator_may_name_an_identifiable_device_by_its_uuid(node_with):
    node = node_with()
    node.reports(fail("npu:npu-b"))
    assert (node.fault.subject, node.fault.uuid) == (NPU1, "NPU-b")
    with pytest.raises(BadInput, match="no NPU is known as 7; give its bay"):
        node.reports(fail("npu:7"))
    with pytest.raises(BadInput, match="no GPU is known"):
        node.reports(fail("gpu:NPU-b"))

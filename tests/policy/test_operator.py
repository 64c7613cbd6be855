import pytest
from msgspec.structs import replace
from timeline import GPU0, Node, fail, ok, terms, warn

from nodevet.errors import BadInput
from nodevet.model import Mode


def test_only_an_operator_clears_a_report():
    node = Node(a=terms())
    assert node.reports(fail(remedy="reboot")) == node.reboots() == node.sees("a", ok()) == "unhealthy"
    assert node.reloads() == "unhealthy"
    assert node.fault.recovery == "an operator: nodevet clear operator node broken"
    assert node.clears("operator", "node", "broken") == "healthy"
    assert [event.by for event in node.events if event.type != "action"] == ["root", "root"]


def test_a_mild_report_does_not_replace_a_critical_one():
    node = Node()
    node.reports(fail())
    with pytest.raises(BadInput, match="clear it first"):
        node.reports(warn())


def test_clear_takes_only_what_matches_every_word():
    node = Node(a=terms(), b=terms())
    node.sees("a", fail(GPU0, remedy="replace"), fail())
    node.sees("b", fail(GPU0))
    node.clears("a", GPU0)
    assert {(fault.check, fault.subject) for fault in node.verdict.faults} == {("a", "node"), ("b", GPU0)}
    with pytest.raises(BadInput, match="did you mean 'broken'"):
        node.clears("brokn")
    assert node.clears() == "healthy"
    assert node.sees("b", fail(GPU0)) == "unhealthy"


def test_a_silence_keeps_the_fault_and_ends_by_itself():
    node = Node(a=terms())
    node.sees("a", fail())
    assert node.silences("a", 600) == node.at(599).restarts() == "degraded"
    assert node.fault.silenced and node.may_start()
    assert node.at(600).waits() == "unhealthy"


def test_observe_mode_shows_what_would_have_happened():
    node = Node(a=terms(), mode="observe")
    assert node.waits() == "healthy"
    assert node.verdict.would_be == "pending"
    assert node.sees("a", fail()) == "degraded"
    assert node.verdict.would_be == "unhealthy"
    assert (node.fault.severity, node.fault.observed, node.may_start()) == ("critical", True, True)


def test_one_check_can_observe_and_later_enforce():
    node = Node(trial=terms(mode=Mode.OBSERVE))
    assert node.sees("trial", fail()) == "degraded"
    assert node.reloads(trial=terms()) == "unhealthy"


def test_a_second_report_does_not_replace_the_first():
    node = Node()
    for message in ("fan", "cable", "fan"):
        node.reports(replace(fail(code="reported"), message=message))
    assert [(f.code, f.message) for f in node.verdict.faults] == [("reported", "fan"), ("reported-2", "cable")]


def test_a_report_may_name_a_gpu_by_index_or_uuid():
    node = Node(gpu=terms())
    node.sees("gpu", ok(GPU0, uuid="GPU-a"))
    node.reports(fail("gpu:0"))
    node.reports(fail("gpu:GPU-a"))
    assert node.fault.subject == GPU0 and not node.may_start([0])
    with pytest.raises(BadInput, match="no GPU is known as 7"):
        node.reports(fail("gpu:7"))

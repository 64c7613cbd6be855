import pytest
from timeline import GPU0, GPU1, Node, deep, fail, ok, terms, unknown

from nodevet import policy
from nodevet.model import Mode, Severity


@pytest.mark.parametrize("remedy", ["reset_gpu", "reboot"])
def test_a_reboot_then_the_subjects_checks_then_the_deep_group(remedy):
    node = Node(gpu=terms(), pcie=terms(), diag=deep())
    node.sees("pcie", ok(GPU0))
    node.sees("gpu", fail(GPU0, remedy=remedy))
    assert node.at(600).sees("gpu", ok(GPU0)) == node.restarts() == "unhealthy"
    assert node.reboots() == node.sees("gpu", ok(GPU0)) == node.sees("pcie", unknown()) == "unhealthy"
    assert node.fault.recovery == "repaired; waiting for a pass of pcie (unknown: node unknown)"
    assert not policy.checks_due(node.record, node.plan)
    assert node.sees("pcie", ok(GPU0)) == "unhealthy"
    assert policy.checks_due(node.record, node.plan) == {"diag"}
    assert node.sees("diag", ok()) == "healthy"


def test_deep_runs_once_and_unknown_holds_the_fault():
    node = Node(gpu=terms(), diag=deep())
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    node.reboots()
    node.sees("gpu", ok(GPU0))
    assert node.sees("diag", unknown()) == node.restarts() == "unhealthy"
    assert not policy.checks_due(node.record, node.plan)
    assert "diag (unknown" in node.fault.recovery
    assert node.sees("diag", ok()) == "healthy"


def test_a_deep_pass_from_before_the_repair_is_no_evidence():
    node = Node(gpu=terms(), diag=deep())
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    node.sees("diag", ok())
    node.reboots()
    assert node.sees("gpu", ok(GPU0)) == "unhealthy"


def test_warnings_and_observed_checks_do_not_hold_a_repaired_node():
    node = Node(site=terms(), load=terms(severity=Severity.WARNING), trial=deep(mode=Mode.OBSERVE))
    node.sees("load", ok())
    node.sees("site", fail(remedy="reboot"))
    node.reboots()
    node.sees("load", fail(code="load-high"))
    assert node.sees("site", ok()) == "degraded"


def test_only_another_device_clears_replace_whichever_check_sees_it():
    node = Node(site=terms(), gpu=terms())
    node.sees("site", fail(GPU0, remedy="replace", uuid="GPU-old"))
    node.reboots()
    assert node.sees("site", ok(GPU0)) == node.sees("gpu", ok(GPU0, uuid="GPU-old")) == "unhealthy"
    assert node.sees("gpu", ok(GPU0, uuid="GPU-old"), ok(GPU1, uuid="GPU-new")) == "unhealthy"
    assert node.sees("gpu", ok(GPU0, uuid="GPU-new")) == "unhealthy"
    assert node.sees("site", ok(GPU0)) == "healthy"


def test_first_learning_a_uuid_is_no_replacement():
    node = Node(site=terms())
    node.sees("site", fail(GPU0, remedy="replace"))
    assert node.sees("site", ok(GPU0, uuid="GPU-a")) == "unhealthy"


def test_a_fault_that_survives_two_reboots_needs_an_operator():
    node = Node(gpu=terms())
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    node.at(3600).reboots()
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    assert node.fault.clears_on == "reboot"
    node.at(7200).reboots()
    assert node.sees("gpu", ok(GPU0)) == "healthy"
    node.at(80000).sees("gpu", fail(GPU0, remedy="reboot"))
    assert (node.fault.clears_on, node.fault.remedy, node.fault.scope) == ("operator", "investigate", "node")
    node.reboots()
    assert node.sees("gpu", ok(GPU0)) == "unhealthy"
    assert node.clears("gpu") == "healthy"


def test_repairs_of_more_than_three_days_ago_are_forgotten():
    node = Node(gpu=terms())
    for day in (0, 2, 4, 6):
        node.at(day * 86400).sees("gpu", fail(GPU0, remedy="reboot"))
        assert node.fault.clears_on == "reboot"
        node.reboots()
        assert node.sees("gpu", ok(GPU0)) == "healthy"


def test_a_milder_finding_does_not_talk_a_fault_out_of_its_repair():
    node = Node(gpu=terms())
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    node.sees("gpu", fail(GPU0, remedy="investigate"))
    assert node.sees("gpu", ok(GPU0)) == "unhealthy"


def test_removing_a_check_retires_polled_faults_but_not_hardware_that_awaits_a_remedy():
    node = Node(site=terms())
    node.sees("site", fail("mount:/scratch"), fail(GPU0, remedy="reset_gpu"))
    assert node.reloads() == "unhealthy"
    assert node.fault.subject == GPU0
    assert node.history == ["opened", "opened", "retired"]
    assert node.reboots() == "healthy"


def test_a_device_fault_stops_only_work_on_that_gpu():
    node = Node(gpu=terms())
    node.sees("gpu", fail(GPU0, remedy="reset_gpu", uuid="GPU-a"), ok(GPU1, uuid="GPU-b"))
    assert [gpu.state for gpu in node.verdict.gpus] == ["unhealthy", "healthy"]
    for gpus in (["1"], ["GPU-b"], ["00000000:5E:00.0"], [GPU1], []):
        assert node.may_start(gpus)
    for gpus in (None, ["0", "1"], ["gpu-A"], ["3b:00"], ["7"], ["no:such"]):
        assert not node.may_start(gpus)
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    assert not node.may_start(["1"])

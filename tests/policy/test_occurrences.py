"""Faults that come from a log line or an event, and maintenance."""

from datetime import timedelta

from msgspec.structs import replace
from timeline import GPU0, GPU1, Node, fail, logged, ok, terms, unknown, warn

from nodevet import policy
from nodevet.model import Device, Mode, Outcome


def gpu_node(**others):
    node = Node(kernel=terms(fail_after=2, fail_for=60), gpu=terms(), **others)
    node.sees("kernel", ok())
    node.sees("gpu", ok(GPU0, uuid="GPU-a"), ok(GPU1, uuid="GPU-b"))
    return node


def test_a_line_counts_at_once_and_a_quiet_log_clears_nothing():
    node = gpu_node()
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-48", "reset_gpu")), ok()) == "unhealthy"
    assert (
        node.at(10**6).sees("kernel", ok())
        == node.sees("gpu", ok(GPU0, uuid="GPU-a"))
        == node.restarts()
        == "unhealthy"
    )
    assert node.verdict.checks[0].outcome == "fail"
    assert policy.reset_wanted(node.record, node.plan)


def test_a_reset_counts_for_its_gpu_whichever_check_sees_it_but_is_no_reboot():
    node = gpu_node()
    faults = fail(GPU0, "xid-48", "reset_gpu"), fail(GPU1, "xid-48", "reset_gpu"), fail(GPU0, "xid-79", "reboot")
    node.sees("kernel", *(logged(node, fault) for fault in faults))
    node.sees("gpu", ok(GPU0, reset=True), ok(GPU1))
    assert {(f.subject, f.code) for f in node.verdict.faults} == {(GPU1, "xid-48"), (GPU0, "xid-79")}


def test_after_a_reboot_the_gpu_must_be_seen_to_pass():
    node = gpu_node()
    node.sees("kernel", logged(node, fail(GPU0, "xid-79", "reboot")))
    assert node.reboots() == node.reboots() == node.sees("kernel", ok()) == node.sees("gpu", unknown()) == "unhealthy"
    assert node.sees("gpu", ok(GPU0, uuid="GPU-a")) == "healthy"


def test_an_xid_from_the_log_and_nvml_is_one_fault_or_one_event():
    node = gpu_node()
    for check, evidence in (("gpu", ""), ("kernel", "the line"), ("gpu", "")):
        errors = fail(GPU0, "xid-48", "reset_gpu", evidence=evidence), warn(GPU0, "xid-13", remedy="restart_job")
        node.sees(check, *(logged(node, error) for error in errors))
    assert node.fault.evidence == "the line"
    assert node.history == ["opened", "job_error"]


def test_an_observed_check_does_not_swallow_what_another_enforces():
    node = gpu_node(trial=terms(mode=Mode.OBSERVE))
    node.sees("trial", logged(node, fail(GPU0, "xid-48", "reset_gpu")))
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-48", "reset_gpu"))) == "unhealthy"


def test_the_root_cause_leads_and_the_strongest_remedy_stands():
    node = gpu_node()
    errors = fail(GPU0, "xid-154", "reboot", secondary=True), fail(GPU0, "xid-119", "reset_gpu")
    node.sees("kernel", *(logged(node, error) for error in errors))
    assert (node.verdict.faults[0].code, node.verdict.remedy) == ("xid-119", "reboot")


def test_a_recovery_line_a_named_check_or_a_reboot_clears_what_the_rule_says():
    for evidence in ("line", "passes", "reboot"):
        node = Node(kernel=terms(), mounts=terms())
        node.sees("kernel", logged(node, fail("nfs:a", "nfs-down"), recovers=True, cleared_by="mounts"))
        assert (
            node.sees("kernel", logged(node, ok("nfs:b", code="nfs-down")))
            == node.sees("mounts", unknown())
            == "unhealthy"
        )
        if evidence == "line":
            node.sees("kernel", logged(node, ok("nfs:a", code="nfs-down")))
        elif evidence == "passes":
            node.sees("mounts", ok())
        else:
            node.reboots()
        assert not node.verdict.faults


def test_only_a_warning_expires_and_from_its_latest_line():
    node = gpu_node()
    node.sees("kernel", logged(node, warn(code="mild"), lasts=100), logged(node, fail(code="grave"), lasts=100))
    node.at(60).sees("kernel", logged(node, warn(code="mild"), lasts=100))
    node.at(159).waits()
    assert len(node.verdict.faults) == 2
    node.at(160).waits()
    assert node.fault.code == "grave"


def test_an_old_line_is_a_warning_until_the_driver_agrees():
    node = gpu_node()
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-95", "reset_gpu"), unconfirmed=True)) == "degraded"
    node.sees("gpu", fail(GPU0, "recovery-action", "reset_gpu", secondary=True))
    assert (node.verdict.faults[0].code, node.verdict.faults[0].severity) == ("xid-95", "critical")


def test_what_was_read_of_a_healthy_gpu_is_kept():
    node = gpu_node()
    node.sees("gpu", replace(ok(GPU0), device=Device("GPU-a", 0, serial="123")))
    node.sees("kernel", replace(logged(node, fail(GPU0)), device=Device("GPU-a")))
    assert (node.verdict.gpus[0].serial, node.verdict.gpus[0].index) == ("123", 0)


def test_inside_an_allocation_other_gpus_do_not_count():
    node = gpu_node()
    node.plan = replace(node.plan, confined=True)
    node.sees("gpu", replace(ok(GPU0), outcome=Outcome.SKIP), ok(GPU1, uuid="GPU-b"))
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-48", "reset_gpu"))) == "healthy"
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-79", "reboot"))) == "unhealthy"


def test_maintenance_excuses_the_work_outlasts_a_reboot_and_ends_with_a_full_pass():
    node = gpu_node()
    assert node.apply(policy.maintain, node.now.time + timedelta(seconds=600), "root") == "pending"
    unloaded = logged(node, fail(GPU0, "gpu-init-failed", "reboot"), maintenance_causes=True)
    assert node.sees("gpu", fail()) == node.sees("kernel", unloaded) == "pending"
    assert node.at(300).reboots() == node.sees("kernel", ok()) == node.sees("gpu", ok(GPU0)) == "pending"
    assert node.at(600).waits() == node.sees("kernel", ok()) == "pending"
    assert node.sees("gpu", ok(GPU0)) == "healthy"
    assert node.history == []


def test_a_reset_also_answers_a_line_that_named_no_gpu():
    node = gpu_node()
    node.sees("kernel", *(logged(node, fail(subject, "x", "reset_gpu")) for subject in ("node", GPU0, GPU1)))
    node.sees("gpu", ok(GPU0, reset=True), ok(GPU1))
    assert {(f.subject, f.clears_on) for f in node.verdict.faults} == {("node", "reset"), (GPU1, "reset")}
    node.sees("gpu", ok(GPU0), ok(GPU1, reset=True))
    assert node.sees("kernel", ok()) == "healthy"


def test_for_a_warning_the_gpus_are_let_go_only_while_the_log_is_heard():
    node = gpu_node(log=terms(groups=("logs",)))
    node.sees("gpu", logged(node, warn(GPU0, "xid-63", remedy="reset_gpu")))
    assert not policy.reset_wanted(node.record, node.plan)
    node.sees("log", ok())
    assert policy.reset_wanted(node.record, node.plan)


def test_a_shared_fault_that_keeps_returning_needs_no_longer_probation():
    node = Node(scratch=terms(recover_after=3))
    for _ in range(8):
        assert node.at(node.second + 30).sees("scratch", fail(shared=True)) == "unhealthy"
        states = [node.at(node.second + 30).sees("scratch", ok()) for _ in range(3)]
        assert states == ["unhealthy", "unhealthy", "healthy"]


def test_a_failure_that_can_pass_by_itself_counts_only_once_it_has_lasted():
    node = Node(kernel=terms())
    lost = fail("lustre:OST1", "lost", shared=True)
    assert node.sees("kernel", logged(node, lost, recovers=True, fail_for=10)) == "healthy"
    node.at(3).sees("kernel", logged(node, ok("lustre:OST1", code="lost")))
    assert node.at(20).waits() == "healthy" and node.history == []
    node.sees("kernel", logged(node, lost, recovers=True, fail_for=10))
    assert [node.at(29).restarts(), node.at(30).waits()] == ["healthy", "unhealthy"]

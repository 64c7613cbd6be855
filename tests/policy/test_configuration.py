"""Configuration changes what a fault does, and never whether it is remembered."""

import pytest
from timeline import GPU0, GPU1, Node, deep, fail, logged, ok, terms, unknown

from nodevet.model import Mode, Remedy, Severity

KMSG = {"source": "kmsg", "groups": ("logs",)}


def after_xid_79(**others):
    node = Node(kernel=terms(**KMSG), **others)
    for name in node.plan.checks:
        node.sees(name, logged(node, fail(GPU0, "xid-79", "reboot"), lasts=60), ok())
    return node


@pytest.mark.parametrize(
    "change",
    [{"severity": Severity.WARNING}, {"mode": Mode.OBSERVE}, {"remedy": Remedy.INVESTIGATE}, {"shared": True}],
    ids=str,
)
def test_a_change_and_its_undoing_leave_the_fault_as_it_was(change):
    node = after_xid_79()
    before = node.fault
    node.reloads(kernel=terms(**KMSG, **change))
    assert node.fault != before
    node.at(30 * 86400).sees("kernel", ok())
    node.restarts()
    assert node.reloads(kernel=terms(**KMSG)) == "unhealthy" and node.fault == before


def test_what_was_seen_as_a_warning_becomes_critical_with_its_check():
    node = Node(kernel=terms(**KMSG, severity=Severity.WARNING))
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-79", "reboot"))) == "degraded"
    assert node.reloads(kernel=terms(**KMSG)) == "unhealthy"


def test_a_rename_keeps_the_fault_and_its_silence():
    node = after_xid_79()
    node.silences("kernel", 100)
    assert node.reloads(dmesg=terms(**KMSG)) == "degraded"
    assert (node.fault.check, node.fault.silenced) == ("dmesg", True)
    assert node.at(100).waits() == "unhealthy"


def test_a_rename_does_not_shorten_a_probation():
    node = Node(port=terms(source="ib", recover_after=3))
    node.sees("port", fail())
    node.reloads(fabric=terms(source="ib", recover_after=3))
    assert [node.at(second).sees("fabric", ok()) for second in (30, 60, 90)] == ["unhealthy", "unhealthy", "healthy"]


def test_a_new_check_that_reads_a_cleared_line_opens_nothing():
    node = after_xid_79()
    line = logged(node, fail(GPU0, "xid-79", "reboot"))
    node.at(10).clears("xid-79")
    node.at(20).reloads(syslog=terms(source="syslog", groups=("logs",)))
    assert node.sees("syslog", line) == "healthy"
    assert node.sees("syslog", logged(node, fail(GPU0, "xid-79", "reboot"))) == "unhealthy"


@pytest.mark.parametrize("muted", ["kernel", "gpu"])
def test_muting_one_check_hides_nothing_that_another_saw(muted):
    node = after_xid_79(gpu=terms(source="nvml"))
    assert node.silences(muted, 100) == "unhealthy" and node.fault.check != muted
    node.silences(muted, 0)
    checks = dict(node.plan.checks)
    checks[muted] = terms(source=checks[muted].source, severity=Severity.WARNING)
    assert node.reloads(**checks) == "unhealthy"
    assert node.silences(node.fault.check, 100) == "degraded"


def test_a_deep_fault_counts_again_when_its_check_is_back():
    node = Node(diag=deep())
    node.sees("diag", fail())
    assert [node.reloads(), node.reloads(diag=deep())] == ["healthy", "unhealthy"]


def test_a_deep_check_that_fails_in_maintenance_keeps_the_node_out():
    node = Node(diag=deep(), gpu=terms())
    node.maintains(600)
    node.sees("diag", fail(GPU1))
    node.maintains(0)
    assert node.sees("gpu", ok(GPU1)) == "unhealthy"


@pytest.mark.parametrize(
    "change", [{"remedy": Remedy.REBOOT}, {"remedy": Remedy.INVESTIGATE}, {"shared": True}], ids=str
)
def test_no_option_makes_a_reboot_mend_permanent_damage(change):
    node = Node(kernel=terms(**KMSG, **change))
    worn, corrupt = fail(GPU0, "xid-64", "replace"), fail("fs:sdb1", "fs-corrupt")
    node.sees("kernel", logged(node, worn), logged(node, corrupt, survives_reboot=True))
    node.at(100).reboots()
    node.sees("kernel", ok())
    node.reloads(kernel=terms(**KMSG))
    assert {fault.code for fault in node.verdict.faults} == {"xid-64", "fs-corrupt"}


def test_a_check_that_is_back_does_not_reopen_what_a_reset_mended():
    node = Node(gpu=terms(source="nvml"))
    line = logged(node, fail(GPU0, "xid-48", "reset_gpu"))
    node.sees("gpu", line, ok(GPU0))
    assert node.at(60).sees("gpu", ok(GPU0, reset=True)) == "healthy"
    node.at(10 * 86400).reloads(gpu=terms(source="nvml"), kernel=terms(**KMSG))
    node.sees("kernel", unknown())  # it is still in its backlog
    assert node.sees("kernel", line, ok()) == "healthy"


def test_renaming_a_quick_and_a_deep_check_of_one_source_does_not_cross_them():
    node = Node(quick=terms(), long=deep())
    node.sees("long", fail())
    node.reloads(thorough=deep(), brief=terms())
    assert node.sees("brief", ok()) == "unhealthy" and node.fault.check == "thorough"


def test_what_maintenance_caused_is_excused_even_if_it_is_read_after_the_end():
    node = Node(kernel=terms(**KMSG))
    node.maintains(600)
    during = logged(node.at(100), fail(GPU0, "gpu-init-failed", "reboot"), maintenance_causes=True)
    after = logged(node.at(700), fail(GPU1, "gpu-init-failed", "reboot"), maintenance_causes=True)
    node.at(800).restarts()
    node.sees("kernel", during, after)
    assert node.fault.subject == GPU1

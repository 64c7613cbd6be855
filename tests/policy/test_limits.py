"""No limit hides a worse fault."""

import pytest
from timeline import GPU0, Node, fail, logged, ok, terms, warn

from nodevet.policy.opening import MAX_FAULTS

STORMS = {
    "shared": lambda n: fail(f"lustre:OST{n}", "lost", shared=True),
    "warnings": lambda n: warn(f"disk:{n}"),
    "milder failures": lambda n: fail(f"disk:{n}"),
    "other reboots": lambda n: fail(f"cpu:{n}", remedy="reboot"),
}


@pytest.mark.parametrize("storm", STORMS.values(), ids=STORMS)
def test_an_xid_in_a_storm_is_kept(storm):
    node = Node(kernel=terms())
    noise = [logged(node, storm(n)) for n in range(MAX_FAULTS + 50)]
    node.sees("kernel", *noise, logged(node, fail(GPU0, "xid-79", "reboot")))
    assert "xid-79" in {fault.code for fault in node.verdict.faults}
    assert len(node.verdict.faults) <= MAX_FAULTS + 2


def test_a_failure_past_the_limit_keeps_the_node_out_when_the_others_have_recovered():
    node = Node(kernel=terms())
    subjects = [f"pump:{n}" for n in range(MAX_FAULTS + 1)]
    node.sees("kernel", *(logged(node, fail(each), recovers=True) for each in subjects))
    node.sees("kernel", *(logged(node, ok(each, code="broken")) for each in subjects[:-1]))
    assert (node.verdict.state, node.fault.code) == ("unhealthy", "too-many-faults")


def test_failing_on_a_new_subject_each_time_counts():
    node = Node(script=terms(fail_after=2, fail_for=5))
    node.sees("script", ok())
    states = [node.at(second).sees("script", fail(f"pid:{second}")) for second in (1, 2, 6, 7)]
    assert states == ["healthy", "healthy", "unhealthy", "unhealthy"]


def test_single_failures_of_subjects_that_then_pass_do_not_add_up():
    node = Node(script=terms(fail_after=2))
    node.sees("script", ok())
    node.sees("script", fail("a:1"), ok("a:2"))
    assert node.sees("script", ok("a:1"), fail("a:2")) == "healthy"

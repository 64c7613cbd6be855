"""A site sets the severity of one code. Like all configuration, that never decides what is remembered."""

import pytest
from timeline import GPU0, Node, fail, logged, ok, terms, unknown, warn

from nodevet import policy
from nodevet.errors import BadInput
from nodevet.model import Severity
from nodevet.policy.blame import blame
from nodevet.policy.codes import CodeTable
from nodevet.policy.opening import MAX_FAULTS


def with_codes(codes, **others):
    return terms(codes=CodeTable.parse(codes), **others)


@pytest.mark.parametrize(("severity", "state"), [("warning", "degraded"), ("ignore", "healthy")])
def test_a_lowered_code_comes_back_when_the_change_is_undone(severity, state):
    node = Node(kernel=with_codes({"XID_119": severity}))
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-119", "reset_gpu"), lasts=60), ok()) == state
    node.at(86400).sees("kernel", ok())
    assert node.restarts() == state
    assert node.reloads(kernel=terms()) == "unhealthy" and node.fault.clears_on == "reset"
    assert node.reloads(kernel=with_codes({"xid-119": severity})) == state


def test_an_ignored_code_shows_nowhere_and_hides_no_other():
    node = Node(boot_grace=300, gpu=with_codes({"nvlink-down": "ignore"}, fail_after=2))
    assert node.sees("gpu", fail(GPU0, "nvlink-down")) == node.sees("gpu", fail(GPU0, "nvlink-down")) == "healthy"
    assert node.verdict.checks[0].outcome == "pass" and not node.history
    both = fail(GPU0, "nvlink-down"), fail(GPU0, "gpu-hung")
    assert [node.sees("gpu", *both) for _ in range(2)] == ["healthy", "unhealthy"]


@pytest.mark.parametrize(("severity", "state"), [("warning", "degraded"), ("ignore", "healthy")])
def test_a_lowered_code_holds_no_other_fault_of_its_subject(severity, state):
    node = Node(gpu=with_codes({"nvlink-down": severity}))
    node.sees("gpu", fail(GPU0, "nvlink-down"), fail(GPU0, "gpu-hung"), fail(GPU0, "gpu-lost", "reboot"))
    node.at(30).reboots()
    assert node.sees("gpu", fail(GPU0, "nvlink-down")) == state
    assert node.reloads(gpu=terms()) == "unhealthy" and node.fault.code == "nvlink-down"


def test_a_code_overrules_the_severity_of_its_check():
    node = Node(disk=with_codes({"disk-full": "critical"}, severity=Severity.WARNING))
    assert node.sees("disk", fail(code="inodes")) == "degraded"
    assert node.sees("disk", fail(code="disk-full")) == "unhealthy" and node.verdict.checks[0].outcome == "fail"


def test_a_raised_warning_stops_work_until_it_passes():
    node = Node(gpu=with_codes({"gpu-leftover": "critical"}))
    for second in (0, 30, 60):
        assert node.at(second).sees("gpu", warn(GPU0, "gpu-leftover")) == "unhealthy"
    assert (node.fault.remedy, node.fault.evicts) == ("investigate", False)
    assert node.at(90).sees("gpu", ok(GPU0)) == "healthy"


def test_a_raised_warning_from_a_log_no_longer_expires():
    node = Node(kernel=with_codes({"oops": "critical"}))
    node.sees("kernel", logged(node, warn(code="oops"), lasts=60))
    assert node.at(3600).waits() == "unhealthy" and node.fault.clears_on == "reboot"
    assert node.reloads(kernel=terms()) == "healthy"


@pytest.mark.parametrize(
    ("severity", "state", "history"),
    [("critical", "unhealthy", ["opened"]), ("warning", "degraded", ["opened"]), ("ignore", "healthy", [])],
)
def test_a_jobs_error(severity, state, history):
    node = Node(kernel=with_codes({"xid-13": severity}))
    assert node.sees("kernel", logged(node, warn(GPU0, "xid-13", remedy="restart_job"))) == state
    assert node.history == history
    assert node.reloads(kernel=terms()) == "healthy"


def test_a_storm_of_an_ignored_code_neither_stops_work_nor_hides_another():
    node = Node(kernel=with_codes({"noise": "ignore"}))
    assert node.sees("kernel", *(logged(node, fail(f"disk:{n}", "noise")) for n in range(MAX_FAULTS + 1))) == "healthy"
    assert node.sees("kernel", logged(node, fail("disk:sda", "dead"))) == "unhealthy" and node.fault.code == "dead"


@pytest.mark.parametrize(
    ("codes", "error"),
    [
        ("xid-119", "must be a table"),
        ({"xid-119": "warn"}, "did you mean 'warning'"),
        ({"xid-119": False}, "unknown value"),
        ({"xid *": "ignore"}, "is not a code"),
        ({"a": {"b": "ignore"}}, "put quotes around"),
    ],
)
def test_mistakes(codes, error):
    with pytest.raises(BadInput, match=error):
        CodeTable.parse(codes)


def test_a_reset_that_can_wait_stops_new_work_and_ends_none():
    node = Node(gpu=terms())
    node.sees("gpu", fail(GPU0, "recovery-action", "reset_gpu", lets_jobs_finish=True))
    assert not node.may_start() and not policy.evictions(node.verdict) and node.fault.lets_jobs_finish
    node.sees("gpu", fail(GPU0, "recovery-action", "reset_gpu"))
    assert policy.evictions(node.verdict) and not node.fault.lets_jobs_finish


def test_a_later_line_that_could_wait_calls_off_no_eviction():
    node = Node(kernel=terms())
    for can_wait in (False, True):
        node.sees("kernel", logged(node, fail(GPU0, "xid-154", "reset_gpu", lets_jobs_finish=can_wait)))
        assert node.fault.evicts


def test_an_ignored_fault_does_not_make_a_blind_check_blame_the_job():
    node = Node(gpu=with_codes({"gpu-vbios": "ignore"}))
    node.sees("gpu", warn(GPU0, "gpu-vbios"))
    since = node.at(10).now.time
    node.at(30).sees("gpu", unknown())
    assert blame(node.record, node.plan, node.verdict, since, None, None, node.now.time).culprit == "unknown"

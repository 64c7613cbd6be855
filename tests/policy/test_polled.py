import pytest
from timeline import START, Node, fail, finding, ok, terms, unknown, warn

from nodevet import policy
from nodevet.model import Remedy, Severity


def test_a_failure_counts_after_its_tries_and_dates_from_the_first():
    node = Node(disk=terms(fail_after=3))
    assert node.at(0).sees("disk", ok()) == "healthy"
    assert node.at(30).sees("disk", fail()) == "healthy"
    assert policy.wants_retry(node.record, node.plan, "disk")
    assert node.at(31).sees("disk", fail()) == "healthy"
    assert node.at(32).sees("disk", fail()) == "unhealthy"
    assert not policy.wants_retry(node.record, node.plan, "disk")
    assert (node.fault.since - START).seconds == 30


def test_blips_never_add_up():
    node = Node(disk=terms(fail_after=2))
    for second in range(0, 300, 30):
        assert node.at(second).sees("disk", ok()) == "healthy"
        assert node.at(second + 1).sees("disk", fail()) == "healthy"


def test_fail_for_rides_out_a_failover_whatever_the_wall_clock_does():
    node = Node(nfs=terms(fail_for=180))
    assert node.at(0).sees("nfs", fail(code="hung")) == "healthy"
    node.skew = 86400
    assert node.at(179).sees("nfs", fail(code="stale")) == "healthy"
    assert node.at(180).sees("nfs", fail(code="hung")) == "unhealthy"


def test_passes_count_at_most_once_each_interval():
    node = Node(disk=terms(recover_after=3))
    node.at(0).sees("disk", fail())
    for second in range(1, 20):
        assert node.at(second).sees("disk", ok()) == "unhealthy"
    assert node.fault.recovery == "3 passes of disk in a row, 30s apart (1 so far)"
    assert node.at(30.9).sees("disk", ok()) == "unhealthy"  # a timer that is a little early
    assert node.at(61).sees("disk", ok()) == "healthy"
    assert node.history == ["opened", "cleared"]


@pytest.mark.parametrize("interruption", [fail(), fail(code="other"), unknown(), finding("skip")])
def test_passes_must_come_in_a_row(interruption):
    node = Node(disk=terms(recover_after=2))
    node.at(0).sees("disk", fail())
    assert node.at(30).sees("disk", ok()) == "unhealthy"
    assert node.at(60).sees("disk", interruption) == "unhealthy"
    assert node.at(90).sees("disk", ok()) == "unhealthy"
    assert node.at(120).sees("disk", ok()) == "healthy"


def test_time_and_other_checks_clear_nothing():
    node = Node(disk=terms(), other=terms())
    node.sees("disk", fail())
    assert node.at(10**7).sees("other", ok()) == "unhealthy"
    assert node.restarts() == node.reboots() == "unhealthy"


def test_a_broken_check_is_visible_but_keeps_no_work_out():
    node = Node(site=terms())
    assert node.sees("site", unknown()) == "degraded"
    assert node.may_start() and not node.verdict.faults
    assert node.restarts() == "degraded"
    assert node.sees("site", ok()) == "healthy"


def test_subjects_recover_apart():
    node = Node(ib=terms())
    node.sees("ib", fail("ib:mlx5_0/1"), fail("ib:mlx5_1/1"))
    node.at(30).sees("ib", ok("ib:mlx5_0/1"), unknown("ib:mlx5_1/1"))
    assert node.fault.subject == "ib:mlx5_1/1"


def test_a_check_that_passes_as_a_whole_speaks_for_subjects_that_it_no_longer_names():
    node = Node(site=terms())
    node.sees("site", fail("service:ldap"))
    assert node.at(30).sees("site", fail("node", "script-timeout")) == "unhealthy"
    assert len(node.verdict.faults) == 2
    assert node.at(60).sees("site", ok()) == "healthy"


def test_a_warning_gets_worse_after_its_own_tries_and_better_after_probation():
    node = Node(disk=terms(fail_after=2, recover_after=2))
    node.at(0).sees("disk", warn())
    assert node.at(1).sees("disk", warn()) == "degraded"
    assert node.at(30).sees("disk", fail()) == "degraded"
    assert node.at(31).sees("disk", fail()) == "unhealthy"
    assert node.at(60).sees("disk", warn()) == "unhealthy"
    assert node.at(90).sees("disk", warn()) == "degraded"
    assert node.history == ["opened", "changed", "changed"]


def test_a_site_can_change_severity_and_remedy():
    node = Node(load=terms(severity=Severity.WARNING), site=terms(remedy=Remedy.REBOOT))
    node.sees("site", ok())
    assert node.sees("load", fail()) == "degraded"
    assert node.sees("site", fail()) == "unhealthy"
    assert (node.verdict.remedy, node.verdict.faults[0].clears_on) == ("reboot", "reboot")


def test_a_fault_that_keeps_returning_has_a_longer_probation_each_time():
    node, probations = Node(link=terms(recover_after=2)), []
    for pause in (30, 30, 30, 86400):
        node.at(node.second + pause).sees("link", fail())
        passes = 1
        while node.at(node.second + 30).sees("link", ok()) != "healthy":
            passes += 1
        probations.append(passes)
    assert probations == [2, 4, 8, 2]


def test_a_shared_fault_keeps_work_out_but_asks_for_no_repair():
    node = Node(nfs=terms(remedy=Remedy.REBOOT))
    assert node.sees("nfs", fail(shared=True)) == "unhealthy"
    assert (node.fault.shared, node.fault.remedy, node.fault.clears_on) == (True, "investigate", "passes")


def test_a_jobs_error_is_one_event_and_no_fault():
    node = Node(site=terms())
    for second in (0, 30, 60):
        assert node.at(second).sees("site", fail(code="oom", remedy="restart_job")) == "healthy"
    assert node.history == ["job_error"]
    assert node.events[0].remedy == "restart_job"


def test_a_check_with_ever_new_codes_opens_a_bounded_number_of_faults():
    node = Node(site=terms())
    for round in range(4):
        node.sees("site", *(fail(code=f"c{round}-{n}") for n in range(100)))
    assert len(node.verdict.faults) == 256


def test_making_a_check_a_warning_releases_the_node():
    node = Node(site=terms())
    node.sees("site", fail())
    assert node.reloads(site=terms(severity=Severity.WARNING)) == node.sees("site", fail()) == "degraded"

from timeline import GPU0, GPU1, Node, deep, fail, ok, terms, unknown, warn

from nodevet.model import Mode


def test_pending_until_every_quick_check_has_reported():
    node = Node(a=terms(), b=terms(), c=terms(), burn_in=deep(), boot_grace=300)
    assert node.waits() == node.sees("a", ok()) == node.sees("b", warn()) == "pending"
    assert not node.may_start()
    assert node.verdict.reason == "starting: waiting for c to report"
    assert node.sees("c", unknown()) == "degraded"


def test_a_late_mount_holds_the_node_without_a_fault():
    """https://github.com/mej/nhc/issues/81: jobs started after a reboot, before GPFS was up."""
    node = Node(gpfs=terms(recover_after=3), boot_grace=300)
    assert node.at(20).sees("gpfs", fail()) == "pending"
    assert node.at(200).restarts() == "pending"
    assert node.at(290).sees("gpfs", ok()) == "healthy"
    assert node.history == []


def test_a_failure_that_outlasts_the_grace_is_a_fault_with_no_healthy_moment_between():
    node = Node(gpfs=terms(), other=terms(), boot_grace=300)
    node.at(299).sees("gpfs", fail())
    assert node.at(301).sees("other", ok()) == "pending"
    assert node.at(304).sees("gpfs", fail()) == "unhealthy"


def test_a_first_try_that_fails_does_not_end_pending():
    node = Node(disk=terms(fail_after=2))
    assert node.at(1000).sees("disk", fail()) == "pending"
    assert node.at(1001).sees("disk", fail()) == "unhealthy"


def test_only_a_boot_enters_pending():
    node = Node(a=terms(), boot_grace=300)
    assert node.sees("a", ok()) == node.restarts() == node.reloads(a=terms(), new=terms()) == "healthy"
    assert node.at(10).sees("new", fail()) == "unhealthy"  # the grace ended with the first pass
    node.at(40).sees("new", ok())
    assert node.reboots() == "pending"


def test_a_device_fault_does_not_let_work_onto_a_pending_node():
    node = Node(gpu=terms(), other=terms())
    assert node.sees("gpu", fail(GPU0, uuid="GPU-a"), ok(GPU1, uuid="GPU-b")) == "unhealthy"
    assert not node.may_start(["1"])
    node.sees("other", ok())
    assert node.may_start(["1"])


def test_observed_and_silenced_checks_hold_nothing():
    node = Node(trial=terms(mode=Mode.OBSERVE), noisy=terms(), boot_grace=300)
    assert node.sees("noisy", fail()) == "pending"
    assert node.silences("noisy", 60) == "healthy"


def test_fail_for_does_not_ride_out_a_mount_that_never_came_up():
    node = Node(gpfs=terms(fail_for=180), boot_grace=60)
    assert node.at(10).sees("gpfs", fail()) == node.at(100).sees("gpfs", fail()) == "pending"
    assert node.at(190).sees("gpfs", fail()) == "unhealthy"

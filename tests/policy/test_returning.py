"""What must pass before a node returns: after `clear --verify`, with a new part, and after a warning under load."""

import pytest
from msgspec.structs import replace
from timeline import GPU0, GPU1, Node, Sourced, deep, fail, finding, logged, ok, terms, unknown, warn

from nodevet import policy
from nodevet.errors import BadInput
from nodevet.model import Device, Hold, HoldKind, Mode
from nodevet.policy import CheckReport, cap, holds, returning
from nodevet.policy.due_tests import find_due_tests, seconds_until_periodic

GPU2 = "gpu:0000:9a:00"
DAY = 86400


class HostTest(Sourced):
    loads_gpus = False


def skip(subject="node", **others):
    return finding("skip", subject, **others)


def polls(node, *slots):
    """Each is a subject and a name, which gives the UUID and the serial number."""
    slots = slots or ((GPU0, "a"), (GPU1, "b"))
    devices = ((subject, Device(f"GPU-{name}", serial=f"165{name}")) for subject, name in slots)
    return node.sees("gpu", ok(), *(replace(ok(subject), device=device) for subject, device in devices))


def passes_tests(node):
    node.sees("cpu", ok())
    return node.sees("burn", *(ok(slot, uuid=each.uuid) for slot, each in node.record.devices.items()))


def verifies(node, *words):
    return node.apply(policy.verify, words, "root", "reseated")


def due(node, by_device=False, retry=False):
    return find_due_tests(node.record, node.plan, by_device=by_device, retry=retry)


def replacements(node):
    return [event.message for event in node.events if event.code == "replaced"]


@pytest.fixture
def node():
    cpu = HostTest(groups=("deep",), fail_after=1, recover_after=1, watches="cpu")
    node = Node(gpu=terms(source="nvml"), kernel=terms(source="kmsg"), burn=deep(source="burn"), cpu=cpu)
    node.sees("kernel", ok())
    assert polls(node) == "healthy"
    return node


def outlives_repairs(node):
    for _ in range(2):
        node.sees("gpu", fail(GPU0, remedy="reboot"))
        node.reboots()
    node.sees("gpu", fail(GPU0, remedy="reboot"))
    assert node.fault.clears_on == "operator"


BREAKS = {
    "a report": lambda node: node.reports(fail()),
    "a report of what no check knows": lambda node: node.reports(fail("fan:3")),
    "a reported warning": lambda node: node.reports(warn()),
    "replace": lambda node: node.sees("gpu", fail(GPU0, remedy="replace")),
    "a log": lambda node: node.sees("kernel", logged(node, fail("fs:sdb1"), survives_reboot=True)),
    "a test": lambda node: node.sees("burn", fail(GPU0, "outlier")),
    "outlived": outlives_repairs,
}


@pytest.mark.parametrize("breaks", BREAKS.values(), ids=BREAKS)
def test_verify_clears_no_fault_until_the_checks_and_then_the_tests_have_passed(node, breaks):
    breaks(node)
    code = node.fault.code
    verifies(node, code)
    assert (node.events[-1].by, node.events[-1].message) == ("root", "reseated; the checks must now pass")
    assert node.fault.clears_on == "verification" and not due(node)
    node.sees("kernel", ok())
    polls(node)
    node.restarts()
    assert due(node).names == {"burn", "cpu"} and "nodevet test" in node.fault.recovery
    node.sees("burn", ok(GPU0), ok(GPU1))
    assert node.sees("cpu", fail(code="wrong-answer")) == "unhealthy"
    assert {fault.code for fault in node.verdict.faults} == {code, "wrong-answer"} and not due(node, retry=True)
    assert node.sees("cpu", ok()) == "healthy"


def test_a_fault_that_was_not_mended_waits_for_its_remedy_again(node):
    node.sees("gpu", fail(GPU0, remedy="replace"))
    verifies(node)
    node.sees("gpu", fail(GPU0, remedy="replace"))
    assert node.fault.clears_on == "replacement" and not due(node)


def test_verify_refuses_what_it_cannot_verify(node):
    with pytest.raises(BadInput, match="no open fault matches brokn"):
        verifies(node, "brokn")
    bare = Node()
    bare.reports(fail())
    with pytest.raises(BadInput, match="no check is configured that could verify"):
        verifies(bare)


def test_skip_holds_only_the_tests_own_fault_and_unknown_holds_any(node):
    node.reports(fail())
    node.sees("burn", fail(GPU0, "outlier"))
    verifies(node)
    node.sees("kernel", ok())
    polls(node)
    node.sees("cpu", skip())
    node.sees("burn", ok(), unknown(GPU0), ok(GPU1))
    assert len(node.verdict.faults) == 2 and not due(node) and due(node, retry=True).again
    node.sees("burn", skip(GPU0), skip(GPU1))
    assert node.fault.code == "outlier" and node.fault.recovery.endswith("to try again: nodevet test")
    assert [gpu.uuid for gpu in node.verdict.gpus] == ["GPU-a", "GPU-b"]


@pytest.mark.parametrize(
    ("subject", "report"),
    [
        (GPU0, CheckReport("burn", [ok(GPU1, uuid="GPU-b")])),
        (GPU0, CheckReport("burn", [ok(), ok(GPU1)])),
        (GPU0, CheckReport("burn", [ok()], gpus=frozenset([GPU1]))),
        ("node", CheckReport("burn", [ok(), ok(GPU1)], gpus=frozenset([GPU1]))),
        ("numa:1", CheckReport("burn", [ok("numa:0")])),
        (GPU0, CheckReport("cpu", [ok(GPU0)])),
    ],
)
@pytest.mark.parametrize("verified", [False, True])
def test_only_that_test_of_that_subject_clears_its_fault(node, subject, report, verified):
    node.sees("burn", fail(subject, "outlier"))
    if verified:
        verifies(node)
        node.sees("kernel", ok())
        polls(node)
        node.sees("cpu", ok())
    assert node.apply(policy.observe, report) == "unhealthy"
    assert node.sees("burn", ok(subject)) == "healthy"


def test_a_test_of_the_other_gpus_verifies_no_reset(node):
    node.sees("gpu", fail(GPU0, remedy="reset_gpu"))
    node.sees("gpu", ok(GPU0, reset=True))
    node.sees("cpu", ok())
    assert node.sees("burn", ok(), ok(GPU1, uuid="GPU-b")) == "unhealthy"
    assert f"it did not test {GPU0}" in node.fault.recovery


def test_one_gpu_is_verified_alone_only_while_the_rest_of_the_node_works(node):
    node.sees("gpu", fail(GPU0, remedy="reset_gpu"))
    node.sees("gpu", ok(GPU0, reset=True))
    assert (due(node).gpus, due(node, by_device=True).gpus) == (None, {GPU0})
    node.reports(fail())
    assert due(node, by_device=True).gpus is None
    node.clears("operator")
    node.apply(returning.narrow_to_gpu_tests)
    assert due(node, by_device=True).names == {"burn"}
    assert node.sees("burn", ok(GPU0)) == "healthy"


@pytest.mark.parametrize("code", ["outlier", "wrong-answer"])
def test_a_tests_fault_is_verified_in_a_replaced_gpu_and_follows_the_old_one(node, code):
    node.sees("burn", fail(GPU0, code))
    polls(node, (GPU0, "c"), (GPU1, "b"))
    assert (node.fault.code, node.fault.clears_on, len(replacements(node))) == (code, "verification", 1)
    assert passes_tests(node) == "healthy"
    polls(node, (GPU0, "c"), (GPU1, "a"))
    assert (GPU1, code) in {(fault.subject, fault.code) for fault in node.verdict.faults}


def test_the_cap_lets_no_work_onto_a_new_gpu_before_its_tests(node):
    node.plan = replace(node.plan, has_hub=True)
    node.apply(cap.announce, 15.0)
    node.sees("burn", fail(GPU0, "outlier"))
    node.apply(cap.let_out, "the hub lets it go out")
    polls(node, (GPU0, "c"), (GPU1, "b"))
    assert node.apply(cap.keep_in, "its slot went to another node during the swap") == "unhealthy"
    assert passes_tests(node) == "healthy"


@pytest.mark.parametrize("slot", [GPU0, GPU2], ids=["in its slot", "with new addresses"])
@pytest.mark.parametrize("upgraded", [False, True])
def test_a_replaced_gpu_is_recorded_and_tested_first(node, slot, upgraded):
    if upgraded:
        node.record.parts = {}
    node.reboots()
    node.sees("kernel", ok())
    assert polls(node, (slot, "c"), (GPU1, "b")) == polls(node, (slot, "c"), (GPU1, "b")) == "unhealthy"
    assert replacements(node) == [
        f"{slot} was replaced: it was serial number 165a (GPU-a), and is now serial number 165c (GPU-c)"
    ]
    assert node.may_start([GPU1]) and not policy.disruptions(node.verdict)
    assert passes_tests(node) == "healthy"


def test_a_drive_that_is_swapped_under_another_name_has_the_whole_node_tested(node):
    node.sees("kernel", ok("disk:nvme0", uuid="S1"), ok("disk:nvme1", uuid="S2"))
    assert node.sees("kernel", ok("disk:nvme0", uuid="S1")) == "healthy"
    assert node.sees("kernel", ok("disk:nvme0", uuid="S1"), ok("disk:nvme2", uuid="S3")) == "unhealthy"
    assert replacements(node) == ["disk:nvme2 was replaced: it was S2, and is now S3"]
    assert due(node, by_device=True).gpus is None and not policy.disruptions(node.verdict)


@pytest.mark.parametrize("under_old_name", [[], [ok("disk:nvme1", uuid="S3")]], ids=["plain", "as `drive` says it"])
def test_a_slow_drive_that_is_swapped_under_another_name_takes_its_fault_along(node, under_old_name):
    node.sees("kernel", ok("disk:nvme0", uuid="S1"), ok("disk:nvme1", uuid="S2"))
    node.sees("cpu", ok("disk:nvme0"), fail("disk:nvme1", "outlier"))
    node.sees("kernel", ok("disk:nvme0", uuid="S1"), ok("disk:nvme2", uuid="S3"), *under_old_name)
    assert (node.fault.subject, node.fault.code) == ("disk:nvme2", "part-replaced")
    node.sees("burn", ok())
    assert node.sees("cpu", ok("disk:nvme0"), ok("disk:nvme2")) == "healthy"
    node.sees("kernel", ok("disk:nvme0", uuid="S1"), ok("disk:nvme2", uuid="S3"), ok("disk:nvme3", uuid="S2"))
    assert (node.fault.subject, node.fault.code) == ("disk:nvme3", "outlier")


def test_a_check_that_is_added_across_a_boot_replaces_no_part_of_another(node):
    node.reboots()
    node.reloads(**node.plan.checks, site=terms(source="site"))
    node.sees("site", ok(GPU0, uuid="a"))
    assert not replacements(node)


def test_a_new_node_is_tested_again_if_its_gpus_appear_only_after_its_tests():
    node = Node(gpu=terms(source="nvml"), burn=deep(source="burn"))
    node.plan = replace(node.plan, tests_new_nodes=True)
    node.apply(returning.hold_new_node)
    node.sees("gpu", ok())
    assert node.sees("burn", skip()) == "healthy"
    assert (polls(node), node.fault.code) == ("unhealthy", "new-node")
    assert node.sees("burn", ok(GPU0), ok(GPU1)) == polls(node) == "healthy"
    node.record.parts = {}  # as in a store of 0.1.0
    assert polls(node) == "healthy"


@pytest.mark.parametrize("asked", ["", "by a table", "by --verify", "for a new node", "by its own fault"])
def test_a_broken_test_keeps_a_node_out_only_if_it_was_asked_for(node, asked):
    node.plan = replace(node.plan, unconfigured=frozenset({"cpu"} if asked == "by a table" else {"cpu", "burn"}))
    if asked == "for a new node":
        node.apply(returning.hold_new_node)
    elif asked == "by its own fault":
        node.sees("burn", fail(GPU0, "outlier"))
    polls(node, (GPU0, "c"), (GPU1, "b"))
    if asked == "by --verify":
        verifies(node)
    node.sees("kernel", ok())
    polls(node, (GPU0, "c"), (GPU1, "b"))
    node.sees("cpu", ok())
    assert node.sees("burn", unknown()) == "unhealthy"
    assert node.apply(returning.give_up_on_broken_tests) == ("unhealthy" if asked else "degraded")
    assert asked or node.events[-1].message == "the checks passed, but burn could not test the node"


def test_another_serial_number_is_a_replacement_and_a_missing_one_is_not(node):
    for serial, count in (("", 0), ("165a", 0), ("999", 1), ("999", 1)):
        node.sees("gpu", replace(ok(GPU0), device=Device("GPU-a", serial=serial)), ok(GPU1, uuid="GPU-b"))
        assert len(replacements(node)) == count


@pytest.mark.parametrize(
    "slots",
    [((GPU0, "b"), (GPU1, "a")), ((GPU1, "a"), (GPU2, "b")), ((GPU0, "c"), (GPU1, "a"), (GPU2, "b"))],
    ids=["swapped", "renumbered", "added"],
)
def test_parts_that_moved_or_were_added_replace_nothing(node, slots):
    node.reboots()
    node.sees("kernel", ok())
    assert polls(node, *slots) == "healthy" and not replacements(node)


def test_two_checks_tell_of_one_replacement_and_of_none_for_their_spelling(node):
    node.reloads(**node.plan.checks, twin=terms(source="twin"), site=terms(source="site"))
    for name in "aac":
        polls(node, (GPU0, name), (GPU1, "b"))
        node.sees("twin", ok(GPU0, uuid=f"GPU-{name}"))
        node.sees("site", ok(GPU1, uuid="b"))
    assert len(replacements(node)) == 1


@pytest.mark.parametrize(
    ("plan", "slots", "state", "recorded"),
    [
        ({"may_move": True}, ((GPU0, "c"), (GPU2, "d")), "healthy", 2),
        ({"may_move": True}, ((GPU0, "c"), (GPU1, "b")), "unhealthy", 1),
        ({}, ((GPU0, "c"), (GPU1, "d")), "unhealthy", 2),
        ({"confined": True}, ((GPU0, "c"),), "healthy", 0),
        ({"mode": Mode.OBSERVE}, ((GPU0, "c"), (GPU1, "b")), "degraded", 1),
        ({"checks": {"gpu": terms(source="nvml")}}, ((GPU0, "c"), (GPU1, "b")), "healthy", 1),
    ],
    ids=["a restarted VM", "one GPU of a VM", "a new board", "confined", "observing", "no tests"],
)
def test_who_is_kept_out_for_other_hardware(node, plan, slots, state, recorded):
    node.plan = replace(node.plan, **plan)
    node.reboots()
    node.sees("kernel", ok())
    assert (polls(node, *slots), len(replacements(node))) == (state, recorded)


def runs_hot(node):
    return node.sees("gpu", ok(GPU0), logged(node, warn(GPU0, "gpu-hot"), lasts=30 * DAY, survives_reboot=True))


def test_a_hot_gpu_warns_until_a_test_of_it_passes(node):
    assert runs_hot(node) == "degraded"
    node.at(3 * DAY).reboots()
    node.sees("kernel", ok())
    assert polls(node) == node.sees("cpu", ok()) == node.sees("burn", ok(GPU1, uuid="GPU-b"), unknown(GPU0))
    assert node.fault.code == "gpu-hot" and not due(node)
    assert (due(node, retry=True).names, due(node, retry=True).gives_way) == ({"burn"}, True)
    assert node.sees("burn", ok(GPU0)) == "healthy"


def test_a_hot_gpu_that_was_mended_is_verified_under_a_long_load(node):
    runs_hot(node)
    verifies(node)
    polls(node)
    assert due(node).sustained


def test_with_no_test_for_it_the_warning_expires_in_a_day(node):
    runs_hot(node)
    node.sees("burn", skip(GPU0))
    assert node.fault.recovery.startswith("1d with no repeat") and not due(node, retry=True)
    assert (node.at(DAY - 1).waits(), node.at(DAY).waits()) == ("degraded", "healthy")


@pytest.mark.parametrize("waiting", [False, True])
def test_the_load_of_a_test_asks_for_no_other_test(node, waiting):
    node.apply(holds.begin, Hold(kind=HoldKind.TEST, until=node.now.time.replace(year=2030), waiting=waiting))
    runs_hot(node)
    assert bool(node.verdict.faults) == waiting


def test_the_periodic_tests_count_from_the_last_whole_run(node):
    def left():
        return seconds_until_periodic(node.record, node.plan, node.now.time, 7 * DAY)

    node.sees("burn", ok())
    assert left() == 0
    node.sees("cpu", ok())
    node.at(2 * DAY).reboots()
    assert left() == 5 * DAY
    node.skew = -400 * DAY
    assert left() == 0
    node.reports(fail())
    assert left() is None

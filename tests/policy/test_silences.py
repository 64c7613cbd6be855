"""Silences of one code or one subject."""

import pytest
from timeline import GPU0, GPU1, Node, fail, logged, ok, terms, unknown

from nodevet.errors import BadInput
from nodevet.policy import repairs
from nodevet.policy.silences import MAX_FAULT_SILENCES


def silenced(node):
    return {(fault.subject, fault.code) for fault in node.verdict.faults if fault.silenced}


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ({"code": " XID_119 "}, {(GPU0, "xid-119"), (GPU1, "xid-119")}),
        ({"subject": "GPU:00000000:3B:00.0"}, {(GPU0, "xid-119"), (GPU0, "xid-79")}),
        ({"code": "xid-119", "subject": "gpu:1"}, {(GPU1, "xid-119")}),
        ({"code": "xid-11"}, set()),
    ],
)
def test_only_what_matches_is_silenced_through_a_restart_and_until_the_end(only, expected):
    node = Node(a=terms())
    node.sees("a", fail(GPU0, "xid-119", uuid="A"), fail(GPU0, "xid-79", uuid="A"), fail(GPU1, "xid-119", uuid="B"))
    assert node.silences("a", 60, **only) == node.at(59).restarts() == "unhealthy"
    assert silenced(node) == expected
    node.at(60).waits()
    assert (silenced(node), node.verdict.silences) == (set(), ())


def test_an_xid_is_silenced_whichever_check_sees_it_but_another_checks_poll_is_not():
    node = Node(kernel=terms(), gpu=terms(), script=terms())
    for check in node.plan.checks:
        node.sees(check, ok())
    node.silences("kernel", 60, code="xid-119")
    assert node.sees("gpu", logged(node, fail(GPU0, "xid-119"))) == "degraded"
    assert node.sees("kernel", logged(node, fail(GPU0, "xid-119"))) == "degraded"
    assert node.sees("script", fail(GPU0, "xid-119")) == "unhealthy"


def test_each_silence_ends_alone_and_a_bare_end_ends_them_all():
    node = Node(a=terms())
    node.sees("a", fail(code="x"), fail(code="y"))
    node.silences("a", 60, code="x")
    assert node.silences("a", 60, code="y") == node.silences("a", 30) == node.at(30).waits() == "degraded"
    assert node.silences("a", 0, code="x") == "unhealthy"
    assert silenced(node) == {("node", "y")}
    node.silences("a", 0)
    assert node.verdict.silences == ()


def test_the_rest_of_the_check_still_counts():
    node = Node(a=terms())
    assert node.silences("a", 60, code="x") == "pending"
    assert node.sees("a", unknown()) == "degraded"


def test_a_silenced_failure_does_not_keep_a_booting_node_pending():
    node = Node(boot_grace=300, a=terms(fail_for=60))
    assert node.sees("a", fail("mount:/old"), ok("mount:/new")) == "pending"
    assert node.silences("a", 600, subject="mount:/new") == "pending"
    assert node.silences("a", 600, subject="mount:/old") in ("healthy", "degraded")


@pytest.mark.parametrize(
    ("kind", "code", "state"),
    [
        ("mount", "mount-options", "degraded"),
        ("mount", "mount-stale", "unhealthy"),
        ("script", "mount-options", "unhealthy"),
    ],
)
def test_another_fault_clears_only_under_a_silenced_code_that_cannot_hide_it(kind, code, state):
    node = Node(a=terms(source=kind))
    node.silences("a", 6000, code=code)
    assert node.sees("a", fail(code=code), fail(code="mount-errors")) == "unhealthy"
    assert node.at(600).sees("a", fail(code=code)) == state
    assert code in [fault.code for fault in node.verdict.faults]


@pytest.mark.parametrize(
    ("silence", "seen", "state"),
    [
        ("pcie-width", "pcie-width", "degraded"),
        ("other", "pcie-width", "unhealthy"),
        ("gpu-hung", "gpu-hung", "unhealthy"),
    ],
)
@pytest.mark.parametrize("check", ["kernel", "gpu"])
def test_a_silenced_code_holds_a_repaired_fault_only_if_it_may_hide_it(check, silence, seen, state):
    node = Node(kernel=terms(), gpu=terms(source="gpu"))
    node.silences("gpu", 6000, code=silence)
    node.sees("gpu", fail(GPU0, seen))
    lost = fail(GPU0, "lost", "reboot")
    node.sees(check, logged(node, lost) if check == "kernel" else lost)
    node.at(60).reboots()
    node.sees("kernel", ok())
    assert node.sees("gpu", fail(GPU0, seen)) == state
    assert any(fault.code == "lost" for fault in node.verdict.faults) == (state == "unhealthy")


def test_a_second_code_waits_for_fail_for_under_a_silenced_one():
    node = Node(a=terms(fail_after=2, fail_for=180))
    node.silences("a", 86400, code="x")
    node.sees("a", fail(code="x"))
    assert node.at(7200).sees("a", fail(code="x")) == "degraded"
    assert node.at(7230).sees("a", fail(code="x"), fail(code="y")) == "degraded"
    began = node.now.time
    assert node.at(7410).sees("a", fail(code="x"), fail(code="y")) == "unhealthy"
    assert [fault.since for fault in node.verdict.faults if fault.code == "y"] == [began]


def test_a_diskless_node_gets_its_silences_back_from_the_mirror():
    old, new = Node(a=terms()), Node(a=terms())
    old.sees("a", fail(code="x"), fail(code="y"))
    old.silences("a", 60, code="x")
    old.silences("a", 60, code="y")
    new.reboots()
    new.silences("a", 90, code="y")  # given while the mirror's file system was not yet there
    new.apply(repairs.restore, old.record)
    assert new.sees("a", fail(code="x"), fail(code="y")) == "degraded"
    new.at(60).waits()
    assert silenced(new) == {("node", "y")}


def test_it_follows_a_renamed_check():
    node = Node(a=terms(source="s"))
    node.sees("a", fail(code="x"))
    node.silences("a", 60, code="x")
    assert node.reloads(b=terms(source="s")) == "degraded"


@pytest.mark.parametrize(
    ("kind", "only", "found"),
    [
        ("kernel_log", {"code": "119"}, fail(code="xid-119")),
        ("gpu", {"code": "Xid119"}, fail(code="xid-119")),
        ("kernel_log", {"code": "SXid12028"}, fail(code="sxid-12028")),
        ("script", {"code": "119"}, fail(code="119")),
        ("script", {"code": "_odd"}, fail(code="_odd")),
        ("mount", {"subject": "mount:/new/"}, fail("mount:/new")),
        ("mount", {"subject": "mount:/"}, fail("mount:/")),
        ("mount", {"subject": "Mount:/data"}, fail("mount:/data")),
        ("mount", {"subject": "mount:/Data"}, fail("mount:/Data")),
        ("script", {"subject": "NODE"}, fail()),
    ],
)
def test_a_usual_other_spelling_matches(kind, only, found):
    node = Node(a=terms(source=f"{kind} digest"))
    node.sees("a", ok(), ok("mount:/data"))
    node.silences("a", 60, **only)
    assert node.sees("a", found) == "degraded"


def test_a_silence_can_be_ended_after_its_subject_has_gone():
    node = Node(a=terms())
    node.sees("a", fail("licence"))
    node.silences("a", 60, subject="licence")
    node.clears("licence")
    node.record.covers = {}
    node.silences("a", 0, subject="licence")
    assert node.verdict.silences == ()


@pytest.mark.parametrize(
    "only",
    [{"code": text} for text in ("xid-*", "a,b", " ")]
    + [{"subject": text} for text in ("scratch", "gpu:7", "mount:*", "mount:", "0000:3b:00.0", "mlx5_0:1")],
)
def test_what_could_never_match_is_refused(only):
    with pytest.raises(BadInput):
        Node(a=terms()).silences("a", 60, **only)


def test_their_number_is_limited():
    node = Node(a=terms())
    for number in range(MAX_FAULT_SILENCES):
        node.silences("a", 60, code=f"c{number}")
    with pytest.raises(BadInput, match="limit"):
        node.silences("a", 60, code="more")

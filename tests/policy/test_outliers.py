"""The comparison of measurements with siblings, peers and the past."""

import pytest
from simulated_fleet import Fleet, measurement

from nodevet.model import Better, Comparison, Norm, Outcome
from nodevet.policy import outliers


def gpus(*values, node="n0", **fields):
    return [measurement(value, f"gpu:0000:{slot:02x}:00", node, **fields) for slot, value in enumerate(values)]


def marks(measurements):
    signs = {Comparison.OK: ".", Comparison.SUSPECT: "s", Comparison.OUTLIER: "O", Comparison.NOT_COMPARED: "?"}
    return "".join(signs[each.comparison] for each in measurements)


def twice(measurements, *more):
    return outliers.confirm(outliers.compare(measurements, *more), outliers.compare(measurements, *more))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((100, 101, 99, 85), "...s"),
        ((100, 100, 88), "..s"),
        ((100, 100, 100, 92), "...."),
        ((100, 100, 100, 200), "...."),  # a fast one makes nobody slow
        ((100, 100, 200), "..."),
        ((100, 50), "??"),
        ((100,), "?"),
        ((100, 100, 100, 0), "...s"),
        ((0, 0, 0, 0), "????"),
        ((-100, -100, -100, -130), "...s"),
        ((100, 118, 84, 109, 91, 113, 87, 102), "........"),  # a wide spread is no outlier
        ((100, 118, 84, 109, 91, 113, 40, 102), "......s."),
    ],
)
def test_siblings(values, expected):
    assert marks(outliers.compare(gpus(*values))) == expected


def test_lower_is_better():
    assert marks(outliers.compare(gpus(10, 10, 5, 11.5, 10, better=Better.LOWER))) == "...s."


def test_a_number_with_no_direction_is_only_shown():
    assert marks(outliers.compare(gpus(60, 60, 60, 90, better=None))) == "????"


def test_a_noisy_number_has_its_own_tolerance():
    assert marks(outliers.compare(gpus(100, 100, 100, 70, 40, tolerance=0.5))) == "....s"


@pytest.mark.parametrize("difference", [{"model": "A100"}, {"setup": "300 W"}, {"unit": "GFLOP/s"}, {"check": "other"}])
def test_what_differs_by_design_is_not_compared(difference):
    odd = measurement(50, "gpu:0000:ff:00", **difference)
    assert marks(outliers.compare([*gpus(100, 100, 100), odd])) == "...?"


def test_mounts_are_no_siblings_but_have_peers():
    def mounts(node, scratch):
        values = {"mount:/home": 1, "mount:/data": 100, "mount:/scratch": scratch}
        return [measurement(value, subject, node) for subject, value in values.items()]

    assert marks(outliers.compare(mounts("n0", 100))) == "???"
    assert marks(outliers.compare_nodes([*mounts("n0", 100), *mounts("n1", 100), *mounts("n2", 50)])) == "........s"


@pytest.mark.parametrize("slow", [4, 5, 6])
def test_with_no_majority_against_them_slow_devices_only_warn(slow):
    judged = twice(gpus(*[100] * (8 - slow), *[50] * slow))
    assert marks(judged) == "." * (8 - slow) + "O" * slow
    assert {finding.outcome for finding in outliers.to_findings(judged)} == {Outcome.WARN}


def test_an_even_split_of_four_only_warns():
    assert {finding.outcome for finding in outliers.to_findings(twice(gpus(100, 100, 50, 50)))} == {Outcome.WARN}


def test_peers_find_a_node_whose_devices_are_all_slow():
    fleet = [*gpus(100, 101, 99), *gpus(100, 100, 102, node="n1"), *gpus(80, 81, 80, node="n2")]
    assert marks(outliers.compare_nodes(fleet)) == "......sss"
    assert marks(outliers.compare_nodes(fleet[3:])) == "......"  # two nodes can't outvote each other


def test_the_past_follows_a_device_to_another_slot():
    past = {outliers.identity_of(measurement(100, "gpu:0000:3b:00", uuid="GPU-a")): 100.0}
    moved, new = measurement(80, "gpu:0000:5e:00", uuid="GPU-a"), measurement(80, "gpu:0000:3b:00", uuid="GPU-b")
    assert marks(outliers.compare([moved, new], past=past)) == "s?"


def test_a_fleet_that_has_slowed_alike_only_warns():
    slow = measurement(80)
    judged = twice([slow], {outliers.group_of(slow): Norm(81, 1, 80)}, {outliers.identity_of(slow): 100.0})
    (finding,) = outliers.to_findings(judged)
    assert finding.outcome == "warn" and "peers are no better" in finding.message


def test_an_outlier_is_bad_twice_running():
    first = outliers.compare(gpus(100, 100, 100, 80, 80, 100, 100))
    second = outliers.compare(gpus(100, 100, 100, 80, 100, 80, 100))
    assert marks(outliers.confirm(first, second)) == "...O.s."


def test_an_outlier_does_not_pass_because_its_peers_are_out_of_reach():
    slow = gpus(80, 80, 80)
    earlier = twice(slow, {outliers.group_of(slow[0]): Norm(100, 1, 80)})
    assert marks(outliers.compare(slow, earlier=earlier)) == "sss"
    assert marks(outliers.compare(gpus(99, 99, 99), earlier=earlier)) == "..."


def test_the_message_gives_what_was_seen_and_what_was_expected():
    (finding,) = outliers.to_findings(twice(gpus(640, 641, 639, 540.5, 640)))
    assert (finding.outcome, finding.code) == ("fail", "outlier")
    assert finding.message == "gpu:0000:03:00: gemm is 540.5 TFLOP/s, expected 640 like its siblings"


def test_a_quick_check_that_differs_only_from_its_past_warns():
    judged = twice([slow := measurement(50)], {}, {outliers.identity_of(slow): 100.0})
    assert [each.outcome for load in (True, False) for each in outliers.to_findings(judged, under_load=load)] == [
        "fail",
        "warn",
    ]


def test_a_simulated_fleet():
    fleet = Fleet(seed=1, nodes=200, spread=0.02, slow=25)
    assert fleet.find_outliers() == fleet.slow

import pytest
from checks.parts import ib_port, unplug
from machine import brief, make


@pytest.mark.parametrize(
    ("seen", "rate", "outcome"),
    [
        ("400 Gb/sec (4X NDR)", 400, "pass"),
        ("400 Gb/sec (4X NDR)", "400 Gb/sec (4X NDR)", "pass"),
        ("2.5 Gb/sec", "2.5Gb/s", "pass"),
        ("2.5 Gb/sec (1X SDR)", 25, "fail"),
        (None, 400, "unknown"),
    ],
)
def test_rates(machine, seen, rate, outcome):
    ib_port(machine, rate=seen)
    assert [finding.outcome for finding in machine.run(make("infiniband", rate=rate))] == [outcome]


def test_messages_name_the_port(machine):
    ib_port(machine, "mlx5_1", state="2: INIT")
    ib_port(machine, "mlx5_2", rate="100 Gb/sec (1X NDR)")
    findings = machine.run(make("infiniband", device="mlx5_1,mlx5_2,mlx5_3", rate=400))
    assert [(finding.code, finding.message) for finding in findings] == [
        ("ib-down", "mlx5_1 port 1 is INIT (LinkUp), expected ACTIVE; is a subnet manager running?"),
        ("ib-rate", "mlx5_2 port 1 runs at 100 Gb/s, expected 400"),
        ("ib-missing", "mlx5_3 port 1 is missing"),
    ]


def test_one_port_of_two(machine):
    ib_port(machine, "mlx4_0", 1)
    ib_port(machine, "mlx4_0", 2, "1: DOWN")
    assert brief(machine.run(make("infiniband", device="mlx4_0"))) == ["pass ib:mlx4_0/1", "fail ib:mlx4_0/2 ib-down"]
    assert brief(machine.run(make("infiniband", device="mlx4_0", port=1))) == ["pass ib:mlx4_0/1"]
    assert brief(machine.run(make("infiniband", device="mlx4_0", port=3))) == ["fail ib:mlx4_0/3 ib-missing"]


def test_an_unnamed_port_counts_once_it_has_been_active(machine):
    check = make("infiniband")
    assert brief(machine.run(check)) == ["skip node"]
    for state, outcome in [("1: DOWN", "skip"), ("4: ACTIVE", "pass"), ("1: DOWN", "fail"), ("", "unknown")]:
        ib_port(machine, state=state)
        assert [finding.outcome for finding in machine.run(check)] == [outcome]
    unplug(machine, "/sys/class/infiniband/mlx5_0")
    assert brief(machine.run(check)) == ["fail ib:mlx5_0/1 ib-missing"]


def test_virtual_functions_and_software_devices_count_only_when_named(machine):
    ib_port(machine, "rxe0", parent="virtual")
    ib_port(machine, "mlx5_9")
    machine.write("/sys/class/infiniband/mlx5_9/device/physfn/vendor", "0x15b3\n")
    assert brief(machine.run(make("infiniband"))) == ["skip node"]
    assert brief(machine.run(make("infiniband", device="mlx5_9"))) == ["pass ib:mlx5_9/1"]


@pytest.mark.parametrize(
    ("counter", "values", "expected"),
    [
        ("link_downed", [40, 41, 42], "pass ib:mlx5_0/1"),
        ("link_downed", [40, 42, 43], "fail ib:mlx5_0/1 ib-flapping"),
        ("link_downed", [40, 0, 1], "pass ib:mlx5_0/1"),
        ("link_downed", [255, 255], "warn ib:mlx5_0/1 ib-counter-full"),
        ("symbol_error", [5000, 5120], "pass ib:mlx5_0/1"),
        ("symbol_error", [5000, 5121], "warn ib:mlx5_0/1 ib-errors"),
        ("symbol_error", [65535], "warn ib:mlx5_0/1 ib-counter-full"),
        ("symbol_error", ["N/A (no PMA)"], "pass ib:mlx5_0/1"),
        ("port_xmit_discards", [0, 9000], "pass ib:mlx5_0/1"),
    ],
)
def test_counters(machine, counter, values, expected):
    check = make("infiniband")
    for value in values:
        ib_port(machine, **{counter: value})
        machine.time += 30
        findings = machine.run(check)
    assert brief(findings) == [expected]


def test_flapping_ends_with_the_window(machine):
    check = make("infiniband", window="10m")
    for seconds, downed, outcome in [(0, 0, "pass"), (30, 5, "fail"), (599, 5, "fail"), (2, 5, "pass")]:
        ib_port(machine, link_downed=downed)
        machine.time += seconds
        assert [finding.outcome for finding in machine.run(check)] == [outcome]

import pytest
from checks.parts import block, interface, unplug
from machine import brief, make

from nodevet.errors import BadInput


def test_a_named_interface_must_be_there_and_up(machine):
    check = make("ethernet", device=["eth0", "bond0"])
    assert brief(machine.run(check)) == ["unknown node"]  # no sysfs at all
    interface(machine, "eth0", "down")
    assert brief(machine.run(check)) == ["fail net:eth0 link-down", "fail net:bond0 link-missing"]
    interface(machine, "eth0")
    interface(machine, "bond0", "unknown", parent="virtual", more={"carrier": 1})
    assert brief(machine.run(check)) == ["pass net:eth0", "pass net:bond0"]


@pytest.mark.parametrize("speed", ["25G", "25 Gb/s", "25GbE", "25000Mb/s", 25000])
def test_speed(machine, speed):
    check = make("ethernet", device="eth0", speed=speed)
    for megabits, outcome in [(25000, "pass"), (100000, "pass"), (-1, "unknown"), (None, "unknown"), (100, "fail")]:
        interface(machine, "eth0", speed=megabits)
        [finding] = machine.run(check)
        assert finding.outcome == outcome
    assert finding.message == "eth0 runs at 100 Mb/s, expected 25 Gb/s"


def test_an_unnamed_port_counts_once_it_has_been_up(machine):
    check = make("ethernet")
    for state, expected in [("down", "skip net:eno1"), ("up", "pass net:eno1"), ("down", "fail net:eno1 link-down")]:
        interface(machine, "eno1", state)
        assert brief(machine.run(check)) == [expected]
    unplug(machine, "/sys/class/net/eno1")
    assert brief(machine.run(check)) == ["fail net:eno1 link-missing"]
    check.notes.forget("net:eno1")
    assert brief(machine.run(check)) == ["skip node"]


def test_what_comes_and_goes_is_ignored(machine):
    interface(machine, "veth1", parent="virtual")
    interface(machine, "wlan0", more={"uevent": "DEVTYPE=wlan\nINTERFACE=wlan0"})
    interface(machine, "enx00", parent="pci0000:00/0000:00:14.0/usb2/2-1/2-1:1.0")
    interface(machine, "dock0", more={"device/removable": "removable"})
    interface(machine, "eth0v0", more={"device/physfn/vendor": "0x15b3"})
    interface(machine, "eth0r0", more={"phys_port_name": "pf0vf0"})
    interface(machine, "ib0", more={"type": 32})
    machine.write("/sys/class/net/bonding_masters", "\n")
    assert brief(machine.run(make("ethernet"))) == ["skip node"]
    assert brief(machine.run(make("ethernet", device="eth0v0"))) == ["pass net:eth0v0"]


def test_a_driver_that_blocks_is_unknown(machine):
    interface(machine, "eth0")
    block(machine, "/sys/class/net/eth0/operstate")
    assert brief(machine.run(make("ethernet", timeout="300ms"))) == ["unknown node"]


@pytest.mark.parametrize("options", [{"device": "eth*"}, {"device": ".."}, {"device": ""}, {"speed": "fast"}])
def test_bad_options(options):
    with pytest.raises(BadInput, match=f"{next(iter(options))}: .* is not"):
        make("ethernet", **options)

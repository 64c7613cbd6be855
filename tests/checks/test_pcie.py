import pytest
from checks.parts import block, pci, unplug
from machine import brief, make

from nodevet.errors import BadInput

GPU = "pci:0000:3b:00.0"


def test_devices_are_counted_by_id(machine):
    check = make("pcie", id="10DE:2330", count=2, width=16)
    assert brief(machine.run(check)) == ["unknown node"]  # no sysfs at all
    pci(machine)
    pci(machine, "0000:17:00.0", "15b3:1021", "020700")
    findings = machine.run(check)
    assert brief(findings) == ["fail pci:10de:2330 pcie-missing", f"pass {GPU}"]
    assert findings[0].message == "found 1 of PCI id 10de:2330, expected 2"
    pci(machine, "0000:5e:00.0")
    assert brief(machine.run(check)) == ["pass pci:10de:2330", f"pass {GPU}", "pass pci:0000:5e:00.0"]


def test_an_id_that_cannot_be_read_is_not_a_missing_device(machine):
    pci(machine, more={"vendor": None})
    assert brief(machine.run(make("pcie", id="10de:2330"))) == ["unknown node"]


@pytest.mark.parametrize("address", ["0000:3b:00.0", "3B:00", "00000000:3B:00.0"])
def test_an_address(machine, address):
    check = make("pcie", address=address)
    pci(machine)
    assert brief(machine.run(check)) == [f"pass {GPU}"]
    unplug(machine, "/sys/bus/pci/devices/0000:3b:00.0")
    assert brief(machine.run(check)) == [f"fail {GPU} pcie-missing"]


@pytest.mark.parametrize(
    ("lanes", "named", "unnamed"),
    [
        ((16, 16, 16), "pass", "pass"),
        ((8, 16, 16), "fail pcie-width", "warn pcie-width"),
        ((8, 16, 8), "fail pcie-width", "pass"),
        ((8, 8, 16), "fail pcie-width", "pass"),
        ((8, 16, None), "fail pcie-width", "pass"),
        ((0, 255, None), "unknown", "pass"),
        ((63, 63, 16), "fail pcie-missing", "warn pcie-missing"),
    ],
)
def test_width(machine, lanes, named, unnamed):
    pci(machine, lanes=lanes, more={"current_link_speed": "2.5 GT/s PCIe", "max_link_speed": "32.0 GT/s PCIe"})
    for check, expected in [(make("pcie", address="3b:00", width=16), named), (make("pcie"), unnamed)]:
        assert [line.replace(f" {GPU}", "") for line in brief(machine.run(check))] == [expected]


def test_a_sleeping_device_is_not_woken(machine):
    pci(machine, more={"power/runtime_status": "suspended"})
    block(machine, "/sys/bus/pci/devices/0000:3b:00.0/current_link_width")
    assert brief(machine.run(make("pcie"))) == [f"pass {GPU}"]


@pytest.mark.parametrize(
    ("errors", "options", "expected"),
    [
        ((1005, 5, 5), {}, f"pass {GPU}"),
        ((1006, 5, 5), {}, f"warn {GPU} pcie-errors"),
        ((5, 6, 5), {}, f"warn {GPU} pcie-errors"),
        ((5, 5, 6), {}, f"warn {GPU} pcie-fatal"),
        ((5, 5, 6), {"address": "3b:00"}, f"fail {GPU} pcie-fatal"),
    ],
)
def test_errors_count_by_growth_on_any_device(machine, errors, options, expected):
    check = make("pcie", **options)
    pci(machine, kind="060400", errors=(5, 5, 5))
    assert brief(machine.run(check)) == [f"pass {GPU}"]
    pci(machine, kind="060400", errors=errors)
    assert brief(machine.run(check)) == [expected]


def test_only_a_built_in_device_that_jobs_use_is_missed(machine):
    check = make("pcie")
    pci(machine)
    pci(machine, "0000:04:00.0", more={"removable": "removable"})
    pci(machine, "0000:05:00.1", more={"physfn/vendor": "0x10de"})
    pci(machine, "0000:06:00.0", "8086:2725", "028000")  # Wi-Fi
    machine.run(check)
    for path in list(machine.path("/sys/bus/pci/devices").iterdir()):
        path.unlink()
    findings = machine.run(check)
    assert brief(findings) == [f"warn {GPU} pcie-missing"]
    assert findings[0].message == "GPU 10de:2330 was at 0000:3b:00.0, and is gone"


def test_a_device_at_a_new_address_is_not_missed(machine):
    check = make("pcie")
    pci(machine)
    machine.run(check)
    unplug(machine, "/sys/bus/pci/devices/0000:3b:00.0")
    pci(machine, "0000:3c:00.0")
    assert brief(machine.run(check)) == ["pass pci:0000:3c:00.0"]


@pytest.mark.parametrize(
    "options",
    [{"id": "nvidia"}, {"address": "3b"}, {"count": 8}, {"width": 16}, {"id": "10de:2330", "address": "3b:00"}],
)
def test_bad_options(options):
    with pytest.raises(BadInput, match=r"checks.test.(id|address): "):
        make("pcie", **options)

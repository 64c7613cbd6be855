"""A GPU that is unlike the others from the first poll."""

import shutil
from datetime import UTC, datetime

import pytest
from agents import until
from checks.parts import task
from gpu.standin import H100
from gpu.test_presence import card
from machine import make

THIRD = "gpu:0000:5d:00"
SLICES = [{"uuid": "MIG-a"}]
NO_LINKS = [0] * 18


def keep(nvml, count, **values):
    del nvml.gpus[count:]
    nvml.set_all(**values)


def codes(rig, after=30):
    return [f"{line.split()[0]} {line.split()[-1]}" for line in rig.poll(after)]


def test_one_odd_gpu_among_eight(rig, nvml):
    for change, expected in [
        ({"width": 1}, "fail pcie-width"),
        ({"width": 8}, "warn pcie-width"),
        ({"width": 4, "max_width": 4}, "warn pcie-width"),
        ({"width": 8, "max_width": 8}, None),
        ({"mig": 1}, "fail gpu-mig"),
        ({"mig": 1, "slices": SLICES}, "warn gpu-mig"),
        ({"compute_mode": 2}, "fail gpu-compute-mode"),
        ({"compute_mode": 3}, "warn gpu-compute-mode"),
        ({"clock": 1200}, "warn gpu-clocks"),
        ({"clock_reasons": 0x2}, "warn gpu-clocks"),
        ({"power_limit": 300_000}, "warn gpu-clocks"),
        ({"generation": 1}, None),
        ({"generation": 1, "processes": 1, "pstate": 8}, None),
        ({"generation": 4, "processes": 1}, "warn pcie-speed"),
        ({"generation": 1, "processes": 1}, "fail pcie-speed"),
        ({"generation": 1, "pstate": 8}, "fail pcie-speed"),
        ({}, None),
    ]:
        nvml.set(3, **(H100 | {"slices": ()} | change))
        assert rig.poll() == ([expected.replace(" ", f" {THIRD} ")] if expected else []), change


@pytest.mark.parametrize(
    ("change", "of_eight", "of_two"),
    [
        ({"memory": 40 << 30}, ["fail gpu-memory"], ["warn gpu-memory"]),
        ({"memory": 76 << 30}, [], []),
        ({"vbios": "96.00.74.00.01"}, ["warn gpu-vbios"], []),
        ({"width": 1}, ["fail pcie-width"], ["warn pcie-width"]),
        ({"name": "NVIDIA H100 PCIe", "memory": 40 << 30, "links": NO_LINKS, "vbios": "1"}, [], []),
    ],
    ids=str,
)
def test_two_are_too_few_to_stop_work_and_another_model_is_no_sibling(rig, nvml, change, of_eight, of_two):
    nvml.set(0, **change)
    assert codes(rig) == of_eight
    keep(nvml, 2)
    rig.check.notes.data.clear()
    assert codes(rig) == of_two


def test_no_nvlink_among_seven_whose_switches_have_no_address(rig, nvml):
    nvml.set_all(peers=[0xFF] * 18)
    nvml.set(3, links=NO_LINKS)
    assert rig.poll() == [f"fail {THIRD} nvlink-down"]


def test_a_card_with_no_bridge_may_be_meant(rig, nvml):
    keep(nvml, 4, name="NVIDIA A100 80GB PCIe")
    nvml.set(0, links=NO_LINKS)
    assert codes(rig) == ["warn nvlink-down"]
    keep(nvml, 3)
    rig.check.notes.data.clear()
    assert codes(rig) == []


@pytest.mark.parametrize("name", ["NVIDIA L4", "NVIDIA L40S", "Tesla T4"])
def test_cards_that_are_wired_x8_by_design(rig, nvml, name):
    keep(nvml, 4, name=name, width=8)
    assert codes(rig) == []
    nvml.set(0, width=4)
    assert codes(rig) == ["warn pcie-width"]


def test_a_lasting_power_brake_stops_work_only_on_the_one_gpu_that_has_it(rig, nvml):
    nvml.set(3, clock_reasons=0x88)
    assert [codes(rig) for _ in range(3)] == [[], [], ["fail gpu-slowdown"]]
    nvml.set_all(clock_reasons=0x88)
    assert [codes(rig) for _ in range(3)][-1] == ["warn gpu-slowdown"] * 8


def test_uncorrected_errors_from_before_the_start_count_once(rig, nvml):
    nvml.set(3, uncorrected=2)
    assert rig.poll() == [f"fail {THIRD} ecc-uncorrected"]
    rig.restart()
    assert rig.poll() == []


def test_an_error_that_xid_94_contained_is_a_warning(rig, nvml):
    rig.poll()
    nvml.xid(3, 94)
    rig.news()
    nvml.set(3, uncorrected=1)
    nvml.set(4, uncorrected=1)
    assert sorted(codes(rig)) == ["fail ecc-uncorrected", "warn ecc-contained", "warn xid-94"]
    assert [f.subject for f in rig.findings if f.code == "ecc-contained"] == [THIRD]
    culprits = {f.code: f.occurrence.culprit for f in rig.findings if f.subject == THIRD and f.occurrence}
    assert culprits == {"xid-94": "node", "ecc-contained": "job"}  # the warning outlasts the job, and blames no other


def test_the_kernel_log_explains_errors_from_before_the_start(rig, nvml, machine):
    line = "NVRM: Xid (PCI:0000:5d:00): 94, pid=7, name=python, Contained: SM (0x1). RST: No, D-RST: No"
    machine.write("/kern.log", f"{datetime.now(UTC).isoformat()} gpu1 kernel: {line}\n")
    rig.check.neighbours = [make("kernel_log", path="/kern.log")]
    machine.run(rig.check.neighbours[0])
    nvml.set(3, uncorrected=1)
    assert rig.poll() == [f"warn {THIRD} ecc-contained"]


def test_only_drain_and_reset_lets_running_work_finish(rig, nvml):
    nvml.set(3, action=4, uncorrected=1)
    nvml.set(4, action=1)
    rig.poll()
    waits = {(f.subject, f.code): f.lets_jobs_finish for f in rig.findings if f.outcome == "fail"}
    assert waits == {
        (THIRD, "recovery-action"): True,
        (THIRD, "ecc-uncorrected"): True,
        (nvml.subject(4), "recovery-action"): False,
    }


def test_settings_that_work_leaves_changed_on_every_gpu(rig, nvml):
    nvml.set_all(power_limit=500_000)  # the site's own
    assert codes(rig) == []
    nvml.set_all(power_limit=600_000)  # an operator's change, while the node is idle
    assert codes(rig) == []
    nvml.set_all(processes=1, clock=1200, compute_mode=3)
    assert codes(rig) == []
    nvml.set_all(processes=0)
    assert codes(rig, after=1) == []  # the Epilog may yet put them back
    assert codes(rig) == ["warn gpu-compute-mode", "warn gpu-clocks"] * 8
    assert rig.findings[2].message.endswith("has its application clock 1200 MHz, which a job has left changed")
    rig.restart()
    nvml.set_all(compute_mode=0)
    assert codes(rig) == ["warn gpu-clocks"] * 8
    nvml.set_all(clock=1980)
    assert codes(rig) == []
    for limit, expected in ((700_500, ["warn gpu-clocks"] * 8), (600_000, [])):  # the next job restores the site's
        nvml.set_all(processes=1, power_limit=limit)
        rig.poll()
        nvml.set_all(processes=0)
        assert codes(rig) == expected


def test_an_operator_accepts_one_difference_at_its_value_until_it_is_mended(rig, nvml):
    nvml.set(3, width=4, links=NO_LINKS)
    assert codes(rig) == ["fail pcie-width", "fail nvlink-down"]
    rig.check.notes.accept(THIRD, "pcie-width")
    rig.restart()
    for width, expected in [(4, []), (1, ["fail pcie-width"]), (4, []), (16, []), (4, ["fail pcie-width"])]:
        nvml.set(3, width=width)
        assert codes(rig) == [*expected, "fail nvlink-down"]


def test_an_acceptance_outlasts_a_diskless_boot(agent, nvml, machine):
    nvml.set(3, width=4, vbios="96.00.74.00.01")
    mirror = agent.folder / "mirror.json"
    agent.options |= {"root": machine.root, "mirror": mirror, "volatile_state": True}
    agent.check("gpu", "gpu", fail_after=1)
    agent.start()
    assert [fault.code for fault in agent.verdict().faults] == ["pcie-width", "gpu-vbios"]
    agent.cli("clear", "--forget", "gpu", THIRD, "pcie-width")
    until(lambda: "accepted" in mirror.read_text(), "the mirror")
    agent.stop()
    shutil.rmtree(agent.state_dir)
    machine.reboot()
    assert [fault.code for fault in agent.start().client.run().faults] == ["gpu-vbios"]


def test_pins_take_the_place_of_siblings(rig, nvml):
    keep(nvml, 3)
    nvml.set(0, vbios="96.00.74.00.0A")
    rig.restart(driver=["575", "580"], memory="80GiB", mig=False, vbios="96.00.99.00.01, 96.00.74.00.0a")
    assert codes(rig) == []
    rig.restart(driver="580.6", memory="141GB", mig=True, vbios="96.00.74.00.0A")
    each = ["fail gpu-memory", "fail gpu-vbios", "fail gpu-mig"]
    assert codes(rig) == ["fail driver-version", *each[::2], *each, *each]


def test_a_board_with_nvswitches_needs_its_fabric_manager(rig, nvml, machine):
    card(machine, "0000:05:00", "nvidia-nvswitch", model="0x1af1", files={"class": "0x068000"})
    nvml.set_all(fabric_state=None, links=NO_LINKS)  # an A100 doesn't tell
    assert rig.poll() == ["fail node fabric-manager"]  # no process can be seen, but no link is up
    nvml.set_all(links=[1] * 18)
    assert rig.poll() == []
    task(machine, 1, "systemd")
    assert rig.poll() == ["fail node fabric-manager"]
    task(machine, 900, "nv-fabricmanager")
    assert rig.poll() == rig.poll() == []
    task(machine, 900, "python")
    nvml.set_all(fabric_state=3)
    assert rig.poll() == ["warn node fabric-manager"]

"""AMD's GPUs on made-up sysfs trees: who uses them, and how jobs name them."""

import shutil

import pytest
from agents import until
from checks.parts import fill, link
from gpu.test_presence import card

KFD = "/sys/class/kfd/kfd"


def subject(slot):
    return f"gpu:0000:{slot:02x}:00"


def uuid(slot):
    return f"GPU-{0xABC00 + slot:016x}"


def plug_in(machine, *slots):
    """A CPU's KFD node, and then one for each slot in this order. A slot that is given twice has two partitions."""
    fill(machine, f"{KFD}/topology/nodes/0", {"gpu_id": 0, "properties": "cpu_cores_count 64\nsimd_count 0"})
    for number, slot in enumerate(slots, 1):
        folder = f"/sys/devices/pci0000:00/0000:{slot:02x}:00.0"
        fill(machine, folder, {"vendor": "0x1002", "unique_id": uuid(slot)[4:], "ras/umc_err_count": "ue: 0\nce: 0"})
        partition = slots[: number - 1].count(slot)
        if not partition:
            link(machine, f"/sys/class/drm/card{slot}/device", folder)
        properties = f"cpu_cores_count 0\nsimd_count 1216\nlocation_id {slot << 8 | partition}\ndomain 0"
        fill(machine, f"{KFD}/topology/nodes/{number}", {"gpu_id": 100 + number, "properties": properties})


def process(machine, files):
    fill(machine, f"{KFD}/proc/4242", {"pasid": 32769, **files})


def end_process(machine):
    shutil.rmtree(machine.path(f"{KFD}/proc/4242"))


def devices(rig):
    assert rig.poll() == []
    return {f.subject: (f.device.index, f.device.uuid) for f in rig.findings if f.device}


@pytest.fixture(autouse=True)
def no_nvidia(nvml):
    nvml.driver(error=9)


@pytest.mark.parametrize(
    ("files", "in_use"),
    [
        ({"vram_101": 0, "vram_102": 1 << 30}, True),
        ({"vram_101": 0, "vram_102": 0, "queues/0/gpuid": 101}, True),
        ({"vram_101": 0, "vram_102": 0}, False),
        ({}, True),
    ],
    ids=["memory", "a queue", "a monitor", "a kernel that tells no more"],
)
def test_they_are_in_use_while_a_process_computes(rig, machine, files, in_use):
    plug_in(machine, 1, 2)
    process(machine, files)
    assert (rig.poll(), rig.check.devices_in_use()) == ([], in_use)
    end_process(machine)
    assert (rig.poll(), rig.check.devices_in_use()) == ([], False)


def test_work_outside_the_allocation_is_not_ours(rig, machine, monkeypatch):
    plug_in(machine, 1, 2)
    process(machine, {"vram_101": 0, "vram_102": 1 << 30})
    for index, in_use in (("0", False), ("1", True)):
        monkeypatch.setenv("ROCR_VISIBLE_DEVICES", index)
        assert (rig.poll(), rig.check.devices_in_use()) == ([], in_use)


def test_a_deep_check_waits_for_the_job_on_an_amd_gpu(agent, machine, nvml):
    plug_in(machine, 1)
    process(machine, {"vram_101": 1 << 30})
    machine.write("/proc/1/stat", "1 (init) S" + " 0" * 30)  # so that other tests' guards are not counted
    agent.options["root"] = machine.root
    agent.check("gpu", "gpu", every="0.1s")
    site, deep = agent.switch("site"), agent.switch("diag", groups=["deep"])
    site.finds({"outcome": "fail", "subject": subject(1), "remedy": "reboot"})
    agent.start().stop()
    site.finds({"outcome": "pass", "subject": subject(1)})
    machine.reboot()
    agent.start()
    for _ in range(3):
        assert [fault.clears_on for fault in agent.client.run().faults] == ["verification"]
    assert deep.runs == 0
    end_process(machine)
    until(lambda: not agent.verdict().faults, "the deep check to pass")
    assert deep.runs == 1


def test_indices_follow_the_kfd_nodes_and_not_the_bus(rig, machine, monkeypatch):
    slots = [*range(11, 0, -1)]  # more than ten, as node 10 comes before node 2 in a listing
    plug_in(machine, *slots)
    assert devices(rig) == {subject(slot): (index, uuid(slot)) for index, slot in enumerate(slots)}
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", f"0,{uuid(5)}")
    assert devices(rig).keys() == {subject(11), subject(5)}


def test_each_partition_takes_an_index(rig, machine, monkeypatch):
    plug_in(machine, 1, 1, 2, 2)
    assert devices(rig) == {subject(1): (0, uuid(1)), subject(2): (2, uuid(2))}
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert devices(rig).keys() == {subject(1)}


def test_a_device_cgroup_renumbers_them(rig, machine, monkeypatch):
    plug_in(machine, 1, 2, 3)
    for node in (1, 2):
        for name in ("gpu_id", "properties"):  # the kernel refuses to read these
            machine.path(f"{KFD}/topology/nodes/{node}/{name}").unlink()
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    assert devices(rig) == {subject(3): (0, uuid(3))}


MI300X = {
    "device": "0x74a1",
    "class": "0x120000",
    "vbios_version": "113-M3000100-102",
    "mem_info_vram_total": 192 << 30,
    "current_compute_partition": "SPX",
    "xgmi_num_links": "00 01 01 01",
    "power_dpm_force_performance_level": "auto",
    "hwmon/hwmon2/power1_cap": 750_000_000,
    "hwmon/hwmon2/power1_cap_default": 750_000_000,
    "ras/aca_gfx": "ue: 0\nce: 0\nde: 0",
    **dict.fromkeys(("current_link_width", "max_link_width"), 16),
}


def test_one_odd_card_among_four(rig, machine):
    plug_in(machine, 1, 2, 3, 4)
    fill(machine, "/sys/devices/pci0000:00", {"max_link_width": 16})
    for slot in (1, 2, 3, 4):
        fill(machine, f"/sys/class/drm/card{slot}/device", MI300X)
    for change, expected in [
        ({"ras/aca_gfx": "ue: 2\nce: 0\nde: 0"}, "fail ras-uncorrected"),
        ({}, None),
        ({"ras/aca_gfx": "ue: 0\nce: 1001\nde: 0"}, "warn ras-corrected"),
        ({"ras/aca_gfx": "ue: 0\nce: 0\nde: 1"}, "warn ras-deferred"),
        ({"current_link_width": 1}, "fail pcie-width"),
        ({"xgmi_num_links": "00 00 00 00"}, "fail xgmi-down"),
        ({"mem_info_vram_total": 96 << 30}, "fail gpu-memory"),
        ({"vbios_version": "113-M3000100-100"}, "warn gpu-vbios"),
        ({"current_compute_partition": "CPX", "mem_info_vram_total": 24 << 30}, "warn gpu-partition"),
        ({"power_dpm_force_performance_level": "low"}, "warn gpu-clocks"),
        ({"hwmon/hwmon2/power1_cap": 300_000_000}, "warn gpu-clocks"),
    ]:
        fill(machine, "/sys/class/drm/card2/device", MI300X | change)
        assert rig.poll(after=3601) == ([expected.replace(" ", f" {subject(2)} ")] if expected else []), change


def test_a_card_that_kfd_lacks_unless_a_cgroup_hides_it(rig, machine):
    plug_in(machine, 1, 2)
    machine.path(f"{KFD}/topology/nodes/2/properties").unlink()
    assert rig.poll() == []
    shutil.rmtree(machine.path(f"{KFD}/topology/nodes/2"))
    assert rig.poll() == [f"fail {subject(2)} gpu-error"]


@pytest.mark.parametrize(
    ("working", "unbound", "expected"),
    [
        ((), [("0x74a1", "0x120000")], ["warn node gpu-count"]),
        ((1,), [("0x74a1", "0x120000")], [f"fail {subject(10)} gpu-missing"]),
        ((1,), [("0x740f", "0x038000")] * 2, ["warn node gpu-count"]),
        ((), [("0x515e", "0x030000")], []),
    ],
    ids=["all", "some", "another model", "a management controller's"],
)
def test_cards_with_no_driver(rig, machine, working, unbound, expected):
    plug_in(machine, *working)
    for slot in working:
        card(machine, f"0000:{slot:02x}:00", "amdgpu", "0x1002", "0x74a1", {"class": "0x120000"})
    for slot, (model, kind) in enumerate(unbound, 10):
        card(machine, f"0000:{slot:02x}:00", "", "0x1002", model, {"class": kind})
    assert rig.poll() == expected

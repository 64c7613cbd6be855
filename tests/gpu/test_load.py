"""What is read of a GPU while it works."""

import pytest
from checks.parts import fill
from gpu.standin import StandIn, build
from gpu.test_amd import plug_in, process


def load(gpu):
    return gpu.temperature, gpu.sm_clock, gpu.utilization, gpu.power


@pytest.mark.parametrize("old_driver", [False, True])
def test_only_a_busy_gpu_is_asked_for_its_load(rig, nvml, tmp_path, old_driver):
    if old_driver:
        nvml = StandIn(nvml.folder, library=build(tmp_path, without=["nvmlDeviceGetTemperatureV"]))
    nvml.set(1, processes=1, temperature=71)
    assert rig.poll() == []
    idle, busy, *_ = rig.check._state.survey.nvidia.values()
    assert (load(idle), load(busy)) == ((None,) * 4, (71, 1755, 99, 640_000))


def test_so_is_only_a_busy_gpu_of_amd(rig, nvml, machine):
    nvml.driver(error=9)
    plug_in(machine, 1, 2)
    sensors = {"temp1_input": 55_000, "temp2_input": 71_500, "freq1_input": 2_100_000_000, "power1_input": 7 * 10**8}
    for slot in (1, 2):
        files = {f"hwmon/hwmon{slot}/{name}": value for name, value in sensors.items()}
        fill(machine, f"/sys/devices/pci0000:00/0000:{slot:02x}:00.0", {"gpu_busy_percent": 97, **files})
    process(machine, {"vram_101": 0, "vram_102": 1 << 30})
    assert rig.poll() == []
    idle, busy = rig.check._state.survey.amd.values()
    assert (load(idle), load(busy)) == ((None,) * 4, (71, 2100, 97, 7 * 10**8))

"""What is read of a GPU while it works."""

import os

import pytest
from agents import start_guard, until
from checks.parts import fill
from gpu.standin import StandIn, build
from gpu.test_amd import plug_in, process
from guards import own_process_table

from nodevet.checks.defaults import DEFAULTS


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


def lags(rig, polls=11):
    """The codes and subjects that this many polls, 30 seconds apart, give."""
    return {(f.code, f.subject) for _ in range(polls) for f in (rig.poll(), rig.findings)[1] if f.code}


@pytest.mark.parametrize(("change", "code"), [({"temperature": 86}, "gpu-hot"), ({"sm_clock": 1490}, "gpu-slow")])
def test_a_gpu_that_lags_for_five_minutes_is_named(rig, nvml, change, code):
    nvml.set_all(processes=1)
    nvml.set(5, **change)
    assert not lags(rig, 5)
    nvml.set_all(utilization=0)  # a checkpoint
    assert not lags(rig, 2)
    nvml.set_all(utilization=98)
    assert not lags(rig, 3)
    assert lags(rig, 1) == {(code, nvml.subject(5))}
    (finding,) = (each for each in rig.findings if each.code)
    assert finding.outcome == "warn" and "on its busy siblings, for 5m of a job" in finding.message


def test_what_a_good_board_or_an_uneven_job_does_is_no_lag(rig, nvml):
    hot = {"temperature": 86, "sm_clock": 1400}
    boards = {
        "a back row": [{"temperature": 60 + index % 4 + 15 * (index > 3)} for index in range(8)],
        "one GPU of the back row": [{}, {}, {}, {"temperature": 78}],
        "more work": [hot, *[{"utilization": 70}] * 7],
        "the others wait in a collective": [hot, *[{"power": 200_000}] * 7],
        "another power limit": [hot | {"power_limit": 500_000}, *[{}] * 7],
        "another model": [hot | {"name": "NVIDIA H200", "uuid": "GPU-200"}, *[{}] * 7],
        "only two": [hot, {}],
        "no sensor": [{"temperature": None, "sm_clock": 0}, *[{}] * 7],
    }
    idle = nvml.gpus
    for name, loads in boards.items():
        nvml.gpus = [gpu | {"processes": 1} | own for gpu, own in zip(idle, loads, strict=False)] + idle[len(loads) :]
        nvml.write()
        assert not {code for code, _ in lags(rig, 12)} & {"gpu-hot", "gpu-slow"}, name


def test_each_job_begins_afresh(rig, nvml):
    nvml.set(5, temperature=86)
    for processes in (1, 0, 1):
        nvml.set_all(processes=processes)
        assert not lags(rig, 8 if processes else 1)


def test_the_agent_tests_a_hot_gpu_once_the_job_has_ended(agent, nvml):
    own_process_table(agent)
    agent.check("gpu", "gpu", every="0.1s", lagging_for="0.3s")
    diag = agent.switch("diag", groups=["deep"])
    nvml.set_all(processes=1)
    nvml.set(5, temperature=86)
    (fault,) = agent.start().becomes("degraded").faults
    assert (fault.code, fault.subject, diag.runs) == ("gpu-hot", nvml.subject(5), 0)
    assert "next idle" in fault.recovery
    nvml.set_all(processes=0)
    agent.becomes("healthy")
    assert diag.runs


def test_a_swapped_gpu_returns_beside_a_job_on_the_others_if_no_test_can_load_it(agent, nvml, machine):
    agent.options["root"] = machine.root
    agent.check("gpu", "gpu")
    agent.checks |= {"perftest": {"kind": "perftest"}, "nvbandwidth": {"kind": "nvbandwidth"}}
    old = nvml.gpus[3]["serial"]
    agent.start()
    with start_guard(agent, "echo ready; read line", "--gpus", "0") as guard:
        nvml.swap(3)
        agent.client.run()
        until(lambda: [event.type for event in agent.events("part-replaced")] == ["opened", "cleared"])
        guard.communicate("\n")
    (event,) = agent.events("replaced")
    assert old in event.message and nvml.gpus[3]["serial"] in event.message
    assert (guard.returncode, agent.verdict().state) == (0, "healthy")


def test_a_broken_tool_that_nobody_asked_for_strands_no_gpu(agent, nvml):
    own_process_table(agent)
    dcgmi = agent.folder / "dcgmi"
    dcgmi.write_text("#!/bin/sh\necho 'Error: Unable to connect to host engine.'\nexit 255\n")
    dcgmi.chmod(0o755)
    agent.env["PATH"] = f"{agent.folder}:{os.environ['PATH']}"
    agent.options["default_checks"] = True
    agent.checks = {name: {"enabled": False} for name in DEFAULTS.keys() - {"gpu", "dcgmi"}}
    agent.tables["tests"] = {"retry_after": "0.05s"}
    agent.start()
    nvml.swap(3)
    agent.client.run()
    (event,) = until(lambda: agent.events("cleared"))
    assert "dcgmi could not test" in event.message and len(agent.events("hold")) == 4

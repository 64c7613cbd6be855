"""The kind `pytorch` on real PyTorch: with CPUs as its devices, and with stand-ins for `torch.cuda` and for NVML."""

import json
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest
from agents import NODEVET, nodevet, toml, until
from checks.parts import fill, state_of
from gpu.conftest import library, nvml, outside_any_job  # noqa: F401
from gpu.test_amd import KFD, plug_in, subject
from machine import brief, make
from msgspec.structs import asdict
from peers.programs import program

from nodevet.model import ComparedMeasurement
from nodevet.policy import outliers


def options(faults, **env):
    env |= {"PYTHONPATH": str(Path(__file__).with_name("torch_site")), "FAULTS": json.dumps(faults)}
    return {"python": str(program("nvrx/venv/bin/python")), "env": env, "gemm_for": "0.3s"}


def write_config(folder, options):
    check = {"kind": "pytorch", **options}
    env = check.pop("env")
    tables = {"agent": {"default_checks": False}, "checks.pytorch": check, "checks.pytorch.env": env}
    (folder / "nodevet.toml").write_text(toml(tables))
    return folder / "nodevet.toml"


def by_subject(findings):
    return {each.subject: each for each in findings}


def values(finding):
    return {each.name: each.value for each in finding.measurements}


def test_just_the_slow_cpu_and_the_wrong_ones_are_named(tmp_path, machine):
    faults = {"cpu:1": "slow", "cpu:3": "wrong sum", "cpu:4": "other bits"}
    config = write_config(tmp_path, options(faults) | {"cpus": 6})
    done = nodevet("test", "--json", "--config", config, "--root", machine.root)
    report = json.loads(done.stdout)
    assert sorted((each["subject"], each["code"]) for each in report["problems"]) == [
        ("cpu:1", "outlier"),
        ("cpu:3", "wrong-answer"),
        ("cpu:4", "wrong-answer"),
    ]
    assert [(each["subject"], each["name"]) for each in report["outliers"]] == [("cpu:1", "gemm")]
    assert sorted(each["subject"] for each in report["passed"]) == ["cpu:0", "cpu:2", "cpu:5", "node"]
    assert {each["name"] for each in report["measurements"] if each["subject"] in ("cpu:0", "node")} == {
        *("host_to_device", "device_to_host", "memory_bandwidth", "gemm"),
        *("peer_copy_in", "peer_copy_out", "all_reduce"),
    }
    assert (done.returncode, report["untested"]) == (1, [])


def test_a_bad_link_names_its_device_and_not_the_partners(machine):
    findings = machine.run(make("pytorch", **options({"cpu:0": "bad links"}), cpus=5, run_only="peer_copy"))
    assert brief(each for each in findings if each.outcome != "pass") == ["fail cpu:3 wrong-answer"]
    measurements = [
        ComparedMeasurement(**asdict(each), node="n", check="c", subject=finding.subject, time=datetime.now(UTC))
        for finding in findings
        for each in finding.measurements
    ]
    assert {each.subject for each in outliers.compare(measurements) if outliers.is_bad(each)} == {"cpu:1"}


def test_each_nvidia_gpu_answers_for_itself(nvml, machine):  # noqa: F811
    faults = ["ecc", "exclusive", "no memory", "another gpu", "glitch", "bad memory", "bad uplink", "wrong reduction"]
    nvml.gpus += [nvml.new_gpu(slot) for slot in (8, 9, 10)]
    nvml.set(8, name="NVIDIA T400")
    nvml.set_all(processes=1)
    busy = shutil.copy(nvml.folder / "steering", nvml.folder / "busy")
    nvml.set_all(processes=0)
    env = {"FAKE_GPUS": "cuda", "START_JOB": json.dumps([str(busy), str(nvml.folder / "steering")])}
    chosen = options({nvml.subject(n): fault for n, fault in enumerate(faults)}, **env) | {"gemm_for": "3s"}
    found = by_subject(machine.run(make("pytorch", **chosen)))
    expected = [
        ("fail", "device-error", "computing a known answer: RuntimeError: CUDA error: uncorrectable ECC error"),
        ("unknown", "", "busy or unavailable"),
        ("unknown", "", "out of memory"),
        ("unknown", "", f"asked for {nvml.gpus[3]['uuid']}, but PyTorch opened"),
        ("fail", "wrong-answer", "repeat 1 of one bfloat16 product gave other bits"),
        ("fail", "wrong-answer", "its memory changed 1 of"),
        ("fail", "wrong-answer", "a copy from the host and back changed 1 of"),
        ("fail", "wrong-answer", "an all-reduce gave 15 of"),
        *[("pass", "", "")] * 3,
    ]
    for index, (outcome, code, words) in enumerate(expected):
        finding = found.pop(nvml.subject(index))
        assert (finding.outcome, finding.code, finding.device.uuid) == (outcome, code, nvml.gpus[index]["uuid"]), (
            finding
        )
        assert words in finding.message
        assert ("peer_copy_in" in values(finding)) == (index in (7, 9, 10))  # the odd model is tested only alone
    assert [(each.subject, each.outcome) for each in found.values()] == [("node", "pass")]
    setups = {each.name: each.setup for each in finding.measurements if each.better}
    assert len(setups) == 6 and "NVSwitch" in setups["peer_copy_in"]
    assert setups["gemm"].startswith("bfloat16 64, torch 2.") and "driver 580.65.06, 700 W" in setups["gemm"]
    shown = {each.name: each.value for each in finding.measurements if not each.better}
    assert shown == {"gemm_temperature": 62, "gemm_clock": 1755}


def test_amd_gpus_outlast_one_that_aborts(nvml, machine):  # noqa: F811
    nvml.gpus = []
    nvml.write()
    plug_in(machine, 5, 6, 7)
    for one, other in ((1, 2), (2, 1)):
        text = f"type 11\nnode_to {other}\nweight 15\nmax_bandwidth 64000"
        fill(machine, f"{KFD}/topology/nodes/{one}/io_links/0", {"properties": text})
    with machine.path(f"{KFD}/topology/nodes/3/properties").open("a") as properties:
        properties.write("\nunique_id 255\n")  # ROCm goes by this, and not by the card's own
    fill(
        machine, "/sys/devices/pci0000:00/0000:05:00.0/hwmon/hwmon0", {"temp2_input": 71000, "freq1_input": 21 * 10**8}
    )
    fill(machine, "/job/4242", {"vram_101": 4096})
    job = json.dumps([str(machine.path("/job")), str(machine.path(f"{KFD}/proc"))])
    env = {"FAKE_GPUS": "rocm", "CUDA_VISIBLE_DEVICES": "0,1,2", "START_JOB": job}
    chosen = options({subject(7): "abort"}, **env) | {"gemm_for": "3s"}
    found = by_subject(machine.run(make("pytorch", **chosen)))
    link = "link:0000:05:00-0000:06:00"
    assert {name: each.code or each.outcome for name, each in found.items()} == {
        **dict.fromkeys((subject(5), subject(6), link, "node"), "pass"),
        subject(7): "device-error",
    }
    assert "GPU Hang" in found[subject(7)].message and "GPU-00000000000000ff" in found[subject(7)].evidence
    assert (values(found[subject(5)])["gemm_temperature"], values(found[subject(5)])["gemm_clock"]) == (71, 2100)
    assert values(found[link])["link_copy"] > 0 < values(found["node"])["all_reduce"]


@pytest.mark.usefixtures("outside_any_job")
def test_sigkill_leaves_no_worker(tmp_path, machine):
    def workers():
        listed = subprocess.run(["pgrep", "-f", str(tmp_path / "mark")], capture_output=True, text=True).stdout
        return [pid for pid in listed.split() if state_of(pid) not in ("", "Z")]

    wrapper = tmp_path / "python"  # its argument marks the processes as ours
    wrapper.write_text(f'#!/bin/sh\nexec {program("nvrx/venv/bin/python")} -X {tmp_path}/mark "$@"\n')
    wrapper.chmod(0o755)
    config = write_config(tmp_path, {"python": wrapper, "cpus": 2, "gemm_for": "5m", "env": {}})
    with subprocess.Popen([*NODEVET, "test", "--config", config, "--root", machine.root]) as running:
        try:
            until(lambda: len(workers()) == 3, "the workers")
        finally:
            running.kill()
    until(lambda: not workers(), "the workers to end")

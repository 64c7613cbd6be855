"""For an idle, healthy machine with GPUs: `pytest -m gpu`. NODEVET_TEST_PYTHON may name the interpreter."""

import os

import pytest
from machine import make, run

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def test_every_gpu_passes_and_is_measured():
    findings = run(make("pytorch", python=os.environ.get("NODEVET_TEST_PYTHON", "")))
    if all(each.outcome == "skip" for each in findings):
        pytest.skip(findings[0].message)
    assert [each for each in findings if each.outcome not in ("pass", "skip")] == []
    for finding in (each for each in findings if each.device and each.outcome == "pass"):
        values = {each.name: each.value for each in finding.measurements}
        # A rate beyond these would mean that a clock was read before the GPU had finished.
        assert 0.5 < values["host_to_device"] < 1000 and 0.5 < values["device_to_host"] < 1000
        assert 20 < values["memory_bandwidth"] < 30_000 and 0.5 < values["gemm"] < 10_000
        assert 20 < values["gemm_temperature"] < 115

"""The example `deep` checks, through the real script check, with stand-ins for their tools."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from agents import nodevet

EXAMPLES = Path(__file__).parent.parent / "examples"
TOOLS = {"dcgmi": "dcgmi", "nccl": "all_reduce_perf"}


@pytest.fixture
def check(tmp_path):
    """Runs deep.toml with one of the tools installed, and gives that check's result."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path, *tmp_path.iterdir()):
        path.chmod(0o755)
    (tmp_path / "python3").symlink_to(sys.executable)
    config = tmp_path / "deep.toml"
    text = config.read_text().replace("/etc/nodevet", str(tmp_path)).replace("/opt/nccl-tests/build", str(tmp_path))
    config.write_text(text)

    def run(name, output, status, arguments):
        if output is not None:
            tool = tmp_path / TOOLS[name]
            tool.write_text(
                f"#!/bin/sh\n[ \"$*\" = '{arguments}' ] || exit 9\n/bin/cat <<'END'\n{output}\nEND\nexit {status}"
            )
            tool.chmod(0o755)
        done = nodevet("check", "--config", config, "--group", "deep", "--json", env={"PATH": str(tmp_path)})
        verdict = json.loads(done.stdout)
        result = next(result for result in verdict["checks"] if result["name"] == name)
        assert (verdict["state"] == "unhealthy") == (result["outcome"] == "fail")
        return f"{result['outcome']}: {result['message']}"

    return run


def report(*results, title="DCGM Diagnostic", **more):
    test = {"name": "memory", "results": results, **more}
    return json.dumps({title: {"test_categories": [{"category": "Hardware", "tests": [test]}]}}, indent=1)


def gpu(number, status, severity=None):
    warnings = {"warnings": [{"warning": "it said why", "error_severity": severity}]} if severity else {}
    return {"entity_group": "GPU", "entity_id": number, "status": status, **warnings}


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        (report(gpu(0, "Pass"), gpu(1, "Skip"), test_summary={"status": "Pass"}), 0, "pass"),
        (report(gpu(0, "Pass"), gpu(1, "Fail", 2)), 205, "fail: dcgmi's test memory on GPU 1: it said why"),
        ("a notice\n" + report({"gpu_id": "3", "status": "Fail"}, title="DCGM GPU Diagnostic"), 226, "fail"),
        (report(gpu(0, "Warn", 1)), 0, "warn"),
        (report(gpu(0, "Fail", 5), test_summary={"status": "Fail"}), 226, "unknown: dcgmi's test memory on GPU 0"),
        (report(gpu(0, "Skip")), 0, "unknown"),
        (report(gpu(0, "Pass")), 226, "unknown"),
        ('{"DCGM Diagnostic": {"runtime_error": "no host engine"}}', 226, "unknown: dcgmi diag: no host engine"),
        ("Error: unable to establish a connection", 255, "unknown: dcgmi diag gave no report"),
        (None, 0, "unknown: cannot run dcgmi"),
    ],
    ids=["good", "bad", "bad-v3", "warning", "set-up", "skipped", "cut-short", "error", "no-json", "missing"],
)
def test_dcgmi(check, output, status, expected):
    assert check("dcgmi", output, status, "diag --json --run 2").startswith(expected)


def footer(wrong, speed):
    return f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}\n# Avg bus bandwidth    : {speed} \n#"


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        (footer(0, 231.5), 0, "pass"),
        (footer(0, 41.2), 0, "fail: all_reduce_perf has a bus bandwidth of 41.2 GB/s, expected 100"),
        (footer(2, 231.5), 1, "fail: all_reduce_perf gives wrong values"),
        ("gpu017: Test CUDA failure common.cu:9 'uncorrectable ECC error encountered'", 2, "fail"),
        ("gpu017: Test CUDA failure common.cu:9 'CUDA driver version is insufficient'", 2, "unknown"),
        ("error while loading shared libraries: libnccl.so.2", 127, "unknown"),
        ("", 0, "unknown"),
        (None, 0, "unknown: cannot run"),
    ],
    ids=["good", "slow", "wrong", "error", "set-up", "no-library", "silent", "missing"],
)
def test_nccl(check, output, status, expected):
    assert check("nccl", output, status, "-b 1G -e 1G -g 8").startswith(expected)


def test_the_manual_shows_the_plug_in_as_it_is():
    page = (EXAMPLES.parent / "docs/writing-a-check.md").read_text()
    assert (EXAMPLES / "plug-in/nodevet_fans.py").read_text() in page

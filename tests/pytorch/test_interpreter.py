"""Finding the site's interpreter, and what the kind says when it can't test. `torch` here is an empty package."""

import asyncio
import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from checks.parts import as_root, script
from gpu.conftest import library, nvml, outside_any_job  # noqa: F401
from machine import brief, make

from nodevet.checks.pytorch.interpreter import find_interpreter
from nodevet.errors import BadInput
from nodevet.host import Host, Unreadable
from nodevet.host.workload import Workload

CUDA, CPU = "cuda = '12.8'\nhip = None", "cuda = hip = None"


@pytest.fixture
def site(monkeypatch):
    """Makes environments in a folder that other users can enter."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)

        def install(name, version=CUDA, body="raise ImportError('libcudnn.so.9: not found')", python=sys.executable):
            packages = Path(folder, name, "lib/python3/site-packages")
            if version:
                (packages / "torch").mkdir(parents=True)
                (packages / "torch/__init__.py").write_text(body)
                (packages / "torch/version.py").write_text(f"__version__ = '2.8.0'\n{version}")
            return script(Path(folder, name, "bin/python"), f'PYTHONPATH={packages} exec {python} -S "$@"')

        yield install


def on_host(function, root="/", workload=Workload()):  # noqa: B008
    async def main():
        with contextlib.closing(Host(root)) as host:
            host.workload = workload
            return await function(host.within(60))

    return asyncio.run(main())


def find(**options):
    return on_host(lambda host: find_interpreter(make("pytorch", **options), host))


def prefix(python):
    return str(Path(python).parent.parent)


def test_the_first_that_has_torch_is_chosen_with_no_import(site, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", prefix(site("venv", version=None)))
    monkeypatch.setenv("CONDA_PREFIX", prefix(conda := site("conda", "cuda = None\nhip = '6.4'")))
    monkeypatch.setenv("PATH", os.path.dirname(on_path := site("path")))
    assert (found := find()).path == conda and (found.torch.version, found.torch.platform) == ("2.8.0", "rocm")
    monkeypatch.delenv("CONDA_PREFIX")
    assert find().path == on_path
    monkeypatch.setenv("PATH", "/nowhere")
    assert find() is None


def test_a_configured_interpreter_that_is_of_no_use(site):
    for python, why in [
        ("/no/python", "no such program"),
        (site("bare", None), "has no PyTorch"),
        ("true", "not a Py"),
    ]:
        with pytest.raises(Unreadable, match=why):
            find(python=python)


@as_root
def test_root_refuses_what_another_user_could_change_and_can_run_it_as_that_user(site, monkeypatch):
    if not shutil.which("python3", path="/usr/bin"):
        pytest.skip("needs a Python that other users can run")
    python = site("theirs", python="/usr/bin/python3")
    monkeypatch.setenv("VIRTUAL_ENV", prefix(python))
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("HUB_TOKEN", "secret")
    for folder in ("lib", "bin"):
        os.chown(f"{prefix(python)}/{folder}", 65534, -1)
        for options in ({}, {"python": python}, {"user": "root"}):
            with pytest.raises(Unreadable, match=r"root refuses .* belongs to user 65534.*set `user`"):
                find(**options)
    with pytest.raises(Unreadable, match="no such user"):
        find(user="no-such-user")
    source = "import os; print(os.getuid(), 0 in os.getgroups(), *map(os.getenv, ('HUB_TOKEN', 'OWN')))"
    interpreter = find(user="65534", env={"OWN": "kept"})
    assert on_host(lambda host: interpreter.run(host, source)).stdout == "65534 False None kept\n"


@pytest.mark.parametrize(
    "options",
    [{"python": "bin/python"}, {"cpus": -1}, {"cpus": 65}, {"run_only": "gem"}, {"gemm_for": "1h"}, {"env": {"=": ""}}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(BadInput, match=next(iter(options))):
        make("pytorch", **options)


@pytest.fixture
def gpus(nvml):  # noqa: F811
    del nvml.gpus[3:]
    nvml.write()
    return nvml


def plan(machine, check, **workload):
    return on_host(check.planned_seconds, machine.root, Workload(**workload))


def test_no_gpu(gpus, machine):
    gpus.gpus.clear()
    gpus.write()
    assert brief(machine.run(make("pytorch"))) == ["skip node"]
    assert plan(machine, make("pytorch")) == 0


def test_gpus_with_no_torch_for_them_are_skipped_by_name(gpus, machine, site):
    for options, why in [({"env": {"PATH": "/nowhere"}}, "set `python`"), ({"python": site("cpu", CPU)}, "CPUs only")]:
        findings = machine.run(check := make("pytorch", **options))
        assert brief(findings) == [f"skip {gpus.subject(n)}" for n in range(3)]
        assert all(why in each.message and each.device for each in findings)
        assert plan(machine, check) == 0


def test_a_failed_import_a_busy_gpu_and_mig(gpus, machine, site):
    gpus.set(1, processes=1)
    gpus.set(2, mig=1)
    broken, mig, busy = machine.run(make("pytorch", python=site("broken")))
    assert brief([broken, busy, mig]) == [
        f"{how} {gpus.subject(n)}" for n, how in enumerate(["unknown", "unknown", "skip"])
    ]
    assert "ImportError: libcudnn.so.9" in broken.message and "in use" in busy.message and "MIG" in mig.message


def test_the_plan_for_eight_gpus_counts_busy_ones_and_keeps_its_budget(nvml, machine, site):  # noqa: F811
    nvml.set_all(processes=1)
    check = make("pytorch", python=site("cuda"))
    assert 30 < (usual := plan(machine, check)) <= 50
    assert 5 < plan(machine, check, brief=True) <= 10
    assert plan(machine, check, sustain=600) == pytest.approx(usual + 600)


def test_a_worker_that_hangs_fails_alone(machine, site):
    body = """
import os, signal
__version__ = "2.8.0"
float32 = bfloat16 = float64 = None
device = set_num_threads = lambda _: None
def zeros(*_, **__):
    if open("/proc/self/comm").read() == "cpu:1\\n":
        os.kill(os.getpid(), signal.SIGSTOP)
"""
    check = make("pytorch", python=site("stuck", body=body), cpus=2, run_only="all_reduce", hang_after="3s")
    findings = machine.run(check)
    assert brief(findings) == ["unknown cpu:0", "fail cpu:1 hung"]  # an all-reduce needs two


def test_a_probe_that_is_cut_short_passes_nothing(machine, site):
    python = site("killed", body="import os; os.kill(os.getppid(), 9)")
    [finding] = machine.run(make("pytorch", python=python, cpus=1))
    assert finding.outcome == "unknown" and "was ended by signal 9" in finding.message

import os
from pathlib import Path

import pytest
from peers.kube import Kube
from peers.sandbox import Sandbox
from peers.slurm import RELEASES, Cluster, new_cluster

SLOW = "test_manual", "test_ray", "test_slurm", "test_kube", "test_ft_launcher"


def pytest_configure(config):
    config.addinivalue_line("markers", "guest: boots the QEMU guest, which takes minutes; `make test-guest` runs these")
    config.addinivalue_line("markers", "may_skip(condition): with the condition true, its program can't be installed")


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.peer)
            if not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(300))  # a file's first test also pays for starting its cluster
    items.sort(key=lambda item: not item.path.name.startswith(SLOW))  # or one worker is left with them at the end


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    excused = any(marker.args[0] for marker in item.iter_markers("may_skip"))
    if report.skipped and os.environ.get("CI") == "true" and not excused:
        report.outcome, report.longrepr = "failed", f"a peer test may not skip in CI: {report.longrepr}"
    if report.failed and call.when != "teardown":
        held = [getattr(value, "cluster", value) for value in item.funcargs.values()]
        for cluster in {each for each in held if isinstance(each, Cluster)}:
            report.sections += cluster.log_tails().items()
    return report


@pytest.fixture(scope="session", autouse=True)
def _root():
    if os.geteuid():
        pytest.skip("needs root, to make namespaces")


@pytest.fixture
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture(params=RELEASES)
def cluster(request):
    """A Slurm cluster of each release, not yet booted."""
    with new_cluster(release=request.param) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def kube_cluster():
    with Kube() as kube:
        yield kube


@pytest.fixture
def kube(kube_cluster):
    """Name it before an agent's fixture, so that the agent has stopped when the cluster is tidied."""
    yield kube_cluster
    kube_cluster.tidy()

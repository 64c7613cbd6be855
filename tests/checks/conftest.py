import subprocess

import pytest
from agents import until
from processes import gone


@pytest.fixture
def spawn():
    """Starts real processes, and ends them after the test."""
    children = []

    def start(*argv, **options):
        children.append(subprocess.Popen(argv, **options))
        until(lambda: not gone(children[-1].pid), "its command line")  # which is empty until the exec is complete
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The only folder on the PATH."""
    folder = tmp_path / "bin"
    folder.mkdir(mode=0o755)
    monkeypatch.setenv("PATH", str(folder))
    return folder

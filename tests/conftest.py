import contextlib
import math
import os
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from agents import Agent
from hubs import Hub
from machine import Machine

MEMORY = "/dev/shm"

os.umask(0o022)  # root refuses scripts and configurations that others can write
# Under nohup or in a shell's background these are ignored, which our children would inherit.
for number, handler in ((signal.SIGHUP, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler)):
    if signal.getsignal(number) == signal.SIG_IGN and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


@pytest.fixture(autouse=True)
def _never_stalled(monkeypatch):
    """Does for the checks that run in this process what `agents.NEVER_STALLED` does for a command."""
    monkeypatch.setattr("nodevet.checks.attempt.STALLED", math.inf)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host")


@contextlib.contextmanager
def maker(request, kind, **options):
    """Each gets a folder that other users can enter, and whose path is short enough for a socket.

    The store is in memory: a busy disk can stall a write for seconds, which an agent reports as a fault.
    """
    in_memory = os.access(MEMORY, os.W_OK)
    with contextlib.ExitStack() as stack:

        def new_folder(parent):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nv", dir=parent)))
            folder.chmod(0o755)
            return folder

        def make():
            made = kind(new_folder("/tmp"), **options)
            if in_memory:
                made.state_dir = made.options["state_dir"] = new_folder(MEMORY) / "state"
            if kind is Agent and request.node.get_closest_marker("peer"):
                made.options["volatile_state"] = False  # to its scheduler, it is a node with a disk
            return stack.enter_context(contextlib.closing(made))

        yield make


@pytest.fixture
def new_agent(request):
    with maker(request, Agent) as make:
        yield make


@pytest.fixture
def agent(new_agent):
    return new_agent()


@pytest.fixture(scope="session")
def postgres():
    from peers.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.peer)])
def new_hub(request):
    """The test runs on each database. With PostgreSQL, all its hubs share one."""
    database = request.getfixturevalue("postgres").new_database() if request.param == "postgres" else ""
    with maker(request, Hub, database=database) as make:
        yield make


@pytest.fixture
def hub(new_hub):
    return new_hub()


@pytest.fixture
def lite_hub(request):
    """For a test that the database has no bearing on."""
    with maker(request, Hub) as make:
        yield make()

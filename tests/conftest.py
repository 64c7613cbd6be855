import contextlib
import os
import signal
import tempfile
import threading
from pathlib import Path

import pytest
from agents import Agent
from hubs import Hub
from machine import Machine

os.umask(0o022)  # root refuses scripts and configurations that others can write
# Under nohup or in a shell's background these are ignored, which our children would inherit.
for number, handler in ((signal.SIGHUP, signal.SIG_DFL), (signal.SIGINT, signal.default_int_handler)):
    if signal.getsignal(number) == signal.SIG_IGN and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host")


@contextlib.contextmanager
def maker(kind, **options):
    """Each gets a folder that other users can enter, and whose path is short enough for a socket."""
    with contextlib.ExitStack() as stack:

        def make():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nv", dir="/tmp")))
            folder.chmod(0o755)
            return stack.enter_context(contextlib.closing(kind(folder, **options)))

        yield make


@pytest.fixture
def new_agent():
    with maker(Agent) as make:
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
    with maker(Hub, database=database) as make:
        yield make


@pytest.fixture
def hub(new_hub):
    return new_hub()


@pytest.fixture
def lite_hub():
    """For a test that the database has no bearing on."""
    with maker(Hub) as make:
        yield make()

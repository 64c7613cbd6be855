import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from agents import Agent
from machine import Machine

os.umask(0o022)  # root refuses scripts and configurations that others can write


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path / "host")


@pytest.fixture
def new_agent():
    """Makes agents, each in a folder that other users can enter and whose path is short enough for a socket."""
    with contextlib.ExitStack() as stack:

        def make():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nv", dir="/tmp")))
            folder.chmod(0o755)
            agent = Agent(folder)
            stack.callback(agent.close)
            return agent

        yield make


@pytest.fixture
def agent(new_agent):
    return new_agent()

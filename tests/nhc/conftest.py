import asyncio

import pytest

from nodevet.host import Host
from nodevet.nhc.session import NhcSession, initial_variables
from nodevet.nhc.site import Scripts


@pytest.fixture
def nhc(machine):
    """Runs one line on the made-up host, or under `root`, and gives its `Result`."""

    def run(line, *, acts=False, root=machine.root, seconds=10, **values):
        async def once():
            host, variables = Host(root), initial_variables("gpu017.example.org")
            variables.set({"TIMEOUT": "30", **values}, export=True)
            session = NhcSession(host.within(seconds), variables, acts=acts, output=print)
            session.load(Scripts())
            try:
                return await session.run(line)
            finally:
                session.close()
                host.close()

        return asyncio.run(once())

    return run

"""Fixtures of the agent's tests."""

import pytest


@pytest.fixture
def load(agent):
    return agent.switch("load", groups=["deep"])

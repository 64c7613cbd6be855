import pytest
from slurm.standin import Slurm


@pytest.fixture
def slurm(agent):
    slurm = Slurm(agent.folder / "slurm")
    agent.tables["slurm"] = {**slurm.options, "every": "0.2s"}
    return slurm


@pytest.fixture
def probe(agent):
    return agent.switch(every="0.1s")

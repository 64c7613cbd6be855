"""Which GPUs a test may load."""

import asyncio
import json

import pytest
from agents import nodevet
from gpu.test_amd import plug_in, process, subject

from nodevet.checks.active.gpus import find_gpus
from nodevet.host import Host


@pytest.fixture(autouse=True)
def four_of_amds(nvml, machine):
    nvml.driver(error=9)
    plug_in(machine, 1, 2, 3, 4)


@pytest.mark.parametrize(
    ("variables", "slots"),
    [
        ({}, [1, 2, 3, 4]),
        ({"ROCR": "2,3"}, [3, 4]),
        ({"ROCR": "2,3", "CUDA": "2,3"}, [3, 4]),
        ({"HIP": "1"}, [2]),
        ({"CUDA": "0,2"}, [1, 3]),
        ({"ROCR": "3,1", "HIP": "0"}, [4]),
        ({"HIP": ""}, []),
    ],
)
def test_only_the_jobs_own(machine, monkeypatch, variables, slots):
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)

    async def find():
        host = Host(machine.root)
        try:
            return await find_gpus(host.within(30))
        finally:
            host.close()

    assert [gpu.subject for gpu in asyncio.run(find())] == [*map(subject, slots)]


def test_with_no_agent_no_test_runs_over_a_process_on_the_gpus(machine, agent):
    load = agent.switch(groups=["deep"])
    process(machine, {"vram_102": 1 << 30})
    done = nodevet("test", "--json", "--root", machine.root, "--config", agent.write())
    assert (done.returncode, load.runs) == (3, 0)
    assert f"process 4242 is using {subject(2)}" in json.loads(done.stdout)["untested"][0]["reason"]

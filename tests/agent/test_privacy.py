"""What an ordinary user can read of a real agent and a real hub."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from agents import until
from floods import NOBODY, as_root, connections

pytestmark = as_root
SECRET = "hunter2"
# The user may not be able to read this Python, so everything is loaded first.
AS_NOBODY = f"""
import encodings.idna, os, sys, msgspec
from pathlib import Path
from hubs import Hub, ask
from nodevet.api.client import Client
agent, hub = Client(sys.argv[1]), Hub(Path(sys.argv[2]))
os.setuid({NOBODY})
read = [agent.verdict(), agent.run(), next(agent.watch()), list(agent.history()), hub.status(), hub.events()]
pages = [ask(hub, path)[2] for path in ("/", "/nodes/gpu017", "/page/news", "/metrics")]
print(msgspec.json.encode(read + pages).decode())
"""


def read_as_nobody(agent, hub):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", AS_NOBODY, agent.socket, hub.folder], capture_output=True, text=True, env=env
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def later():
    return datetime.now(UTC) + timedelta(hours=1)


def test_notes_output_configuration_and_other_jobs_are_hidden(agent, lite_hub, later):
    switch = agent.switch()
    lite_hub.start().enrol(agent).start()
    switch.does(f"echo 'the fan has stopped'; echo {SECRET}; echo {SECRET} >&2; exit 1")
    agent.client.run()
    agent.client.report("a cable is loose")
    agent.client.clear("operator", reason=f"ticket {SECRET}")
    agent.client.silence("probe", later, reason=f"ticket {SECRET}")
    agent.cli("run", "--", "false", env=os.environ | {"SLURM_JOB_ID": SECRET})
    agent.checks["probe"]["timeout"] = SECRET
    agent.reload()
    for verb, fields in {"maintenance": {"hosts": "gpu017", "seconds": 3600}, "pause": {}}.items():
        lite_hub.command(verb, reason=f"ticket {SECRET}", **fields)
    until(lambda: lite_hub.events("maintenance") and lite_hub.status().nodes[0].maintenance, "the hub to hear")

    told = {event.code or event.type for event in lite_hub.events() if SECRET in event.message + event.job}
    assert told >= {"reported", "silence", "job", "reload-failed", "maintenance", "paused"}
    public = read_as_nobody(agent, lite_hub)
    assert "the fan has stopped" in public and SECRET not in public


def test_a_user_reads_their_own_jobs(agent, lite_hub):
    lite_hub.start().enrol(agent).start()
    with connections(agent) as connect:
        assert connect(b"NODEVET/1 job job=77 status=1\n").recv(99).startswith(b"0")
    until(lambda: lite_hub.events("job"), "the hub to hear")
    *_, own, _, at_the_hub = json.loads(read_as_nobody(agent, lite_hub))[:6]
    assert [event["job"] for event in own + at_the_hub if event["type"] == "job"] == ["77", "77"]

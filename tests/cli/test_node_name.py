"""`%n` in `--endpoint` and `--config`."""

import os
import socket

import pytest
from agents import nodevet

COMMANDS = [["gate"], ["status"], ["history"], ["doctor"], ["blame", "--since", "1s"], ["run"], ["run", "--grace=1s"]]


@pytest.mark.parametrize("option, file", [("--endpoint", "agent.sock"), ("--config", "nodevet.toml")])
def test_every_command_puts_in_slurms_name_of_the_node(agent, option, file):
    agent.start()
    env = {**os.environ, "SLURMD_NODENAME": agent.folder.name}
    for command in COMMANDS:
        done = nodevet(*command, option, f"/tmp/%n/{file}", *["--", "true"] * (command[0] == "run"), env=env)
        assert (done.returncode, done.stderr) == (0, ""), command


def test_outside_slurm_it_is_the_short_host_name(agent):
    agent.start()
    (agent.folder / f"{socket.gethostname().partition('.')[0]}.sock").symlink_to(agent.socket)
    env = {name: value for name, value in os.environ.items() if name != "SLURMD_NODENAME"}
    for command in ("gate", "status"):
        assert nodevet(command, "--endpoint", agent.folder / "%n.sock", env=env).returncode == 0

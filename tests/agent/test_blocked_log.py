"""A standard error that nobody reads."""

import contextlib
import os
import re
import subprocess
import sys

import pytest
from agents import NODEVET, until


@pytest.fixture
def full_pipe():
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"\n" * 4096)
    os.set_blocking(writer, True)
    with open(reader, "rb") as output, open(writer, "wb") as input:
        yield output, input


def test_the_agent_answers_and_stops(agent, full_pipe):
    agent.process = subprocess.Popen([*NODEVET, "serve", "--config", agent.write()], stderr=full_pipe[1])
    until(agent._answers, "the agent to answer")
    agent.client.report("it is broken")
    assert agent.cli("gate").returncode == 1
    assert agent.stop() == 0


@pytest.mark.parametrize("command", ["serve", "hub"])
def test_an_error_at_the_start_still_ends_the_service(tmp_path, full_pipe, command):
    (config := tmp_path / "bad.toml").write_text("[nonsense")
    assert subprocess.run([*NODEVET, command, "--config", config], stderr=full_pipe[1], timeout=30).returncode == 2


def test_every_line_is_written_or_counted_as_dropped(full_pipe):
    script = """import logging
from nodevet.cli.log import start_log
start_log(False)
for n in range(20000):
    logging.warning("line %d", n)
print(flush=True)
input()"""
    output, input = full_pipe
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": input}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            lines = []
            while not lines or not lines[-1].endswith("line 19999"):
                lines += filter(None, [output.readline().decode().strip()])
        finally:
            process.kill()
    dropped = int(re.search(r"WARNING dropped (\d+) log lines", lines[0])[1])
    assert dropped > 10000 and [int(line.split()[-1]) for line in lines[1:]] == [*range(dropped, 20000)]

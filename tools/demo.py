"""`make demo`: the real agent watches a simulated node lose a GPU and get it back. It needs no GPU and no root."""

import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from agents import NODEVET, Agent, until
from gpu.standin import COMPILER, StandIn
from machine import Machine


def say(text):
    print(f"\n\033[1m# {text}\033[0m" if sys.stdout.isatty() else f"\n# {text}", flush=True)


def show(agent, *arguments):
    print(f"$ nodevet {' '.join(arguments)}", flush=True)
    command = [*NODEVET, *arguments, "--endpoint", str(agent.socket)]
    status = os.waitstatus_to_exitcode(os.waitpid(os.posix_spawn(command[0], command, os.environ), 0)[1])
    if arguments[0] == "gate":
        print(f"(exit status {status})", flush=True)


def play(agent, nvml):
    say("The agent has started, and all eight GPUs are well.")
    show(agent, "status")

    say("GPU 3 has a memory error that it cannot contain (Xid 95), and its driver asks for a reset.")
    nvml.set(3, action=1)
    nvml.xid(3, 95)
    until(lambda: len(agent.verdict().faults) == 2, "the agent to hear of both")
    show(agent, "status")

    say("Work on that GPU is refused. The other seven carry on.")
    show(agent, "gate", "--gpus", "3")
    show(agent, "gate", "--gpus", "0,1,2,4,5,6,7")

    say("Restarting the agent mends nothing, so the fault stays.")
    agent.stop()
    agent.start()
    show(agent, "gate", "--gpus", "3")

    until(lambda: not nvml.attached, "the agent to let go")
    say("The agent has let go of the GPUs, so a reset can work. After one, the driver asks for nothing more.")
    nvml.set(3, action=0)
    agent.becomes("healthy")
    show(agent, "history")
    show(agent, "status")


def main():
    if not COMPILER:
        sys.exit("The demo compiles a stand-in for NVIDIA's library. Install a C compiler, such as gcc.")
    print("This node is simulated: its eight GPUs are a stand-in for NVIDIA's library. The agent is the real one.")
    for name in [name for name in os.environ if name.endswith("_VISIBLE_DEVICES")]:
        del os.environ[name]
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="nodevet-demo-", dir="/tmp") as name:
        folder = Path(name)
        agent, nvml = Agent(folder), StandIn(folder / "nvml")
        agent.env = nvml.env
        agent.options |= {"node": "simulated", "root": Machine(folder / "host").root}
        agent.check("gpu", "gpu", count=8, every="2s")
        try:
            play(agent.start(), nvml)
        finally:
            agent.close()
    say("That was a simulation. `make run` checks this machine.")


if __name__ == "__main__":
    main()

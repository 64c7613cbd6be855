"""Which checks a fresh gate takes for overdue."""

import socket

from agents import until


def test_a_check_that_has_answered_is_not_overdue_for_running_again_while_a_slower_one_ends(agent):
    quick, slow = agent.switch("quick", timeout="5m"), agent.switch("slow", timeout="5m")
    agent.start()
    release, runs = agent.folder / "release", quick.runs
    slow.does(f"until [ -e {release} ]; do sleep 0.05; done; sleep 3")
    with socket.socket(socket.AF_UNIX) as gate, socket.socket(socket.AF_UNIX) as other:
        gate.connect(str(agent.socket))
        gate.sendall(b"NODEVET/1 gate fresh within=60\n")
        until(lambda: quick.runs > runs)
        agent.client.run(["quick"])  # so the gate's run of it is over
        quick.does(f"touch {release}; sleep 600")
        other.connect(str(agent.socket))
        other.sendall(b"NODEVET/1 gate fresh within=60\n")
        gate.settimeout(60)
        assert gate.recv(999).startswith(b"0 ")

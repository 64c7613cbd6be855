"""The gate's protocol, against a real agent. Its fixture fails if the log has a traceback."""

import re
import socket

from fuzzing import damaged, seeded
from hypothesis import given

REQUESTS = [
    "gate gpus=0,1 node_gpus=GPU-5d1c",
    "gate group=prolog within=0.5",
    "blame since=1772452649.5 job=7 status=1",
    "blame since=9999999999 gpus=",
    "blame fresh within=1 since=1772452649.5",
    "job job=7_2 status=9999999999 uid=1000",
]


def test_every_request_gets_one_printable_line_and_changes_no_verdict(agent):
    agent.start()

    @seeded(150)
    @given(damaged(REQUESTS, [*"=,.9", "\udcff", " gpus=", " uid=", " status="]))
    def ask(words):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(20)
            connection.connect(str(agent.socket))
            connection.sendall(f"NODEVET/1 {words}\n".encode(errors="surrogateescape"))
            reply = connection.recv(9999).decode()
        assert re.fullmatch(r"[02] .+\n", reply) and reply[:-1].isprintable()

    ask()
    assert agent.verdict().state == "healthy"

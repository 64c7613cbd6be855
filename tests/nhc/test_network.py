import os
import socket
from pathlib import Path

import pytest

ROOT = Path("/")


def test_ping_has_nhcs_defaults(nhc, tmp_path):
    (ping := tmp_path / "ping").write_text('#!/bin/sh\n[ "$*" = "-n -q -c 3 -t 2 -w 1 up" ]\n')
    ping.chmod(0o755)
    [failure] = nhc("check_net_ping -c 3 up down", PATH=str(tmp_path)).failures
    assert failure.message == "check_net_ping:  No response received from down"
    ping.unlink()
    assert nhc("check_net_ping up", PATH=str(tmp_path)).unknowns


@pytest.mark.parametrize(
    ("flags", "found"),
    [
        ("-p tcp -s LISTEN -r '0.0.0.0:*' -u {uid} -d '{name}'", True),
        ("-s ESTABLISHED", True),
        ("-s ESTAB", True),
        ("-p udp", False),
        ("-d sshd", False),
    ],
)
def test_sockets_in_either_spelling(nhc, flags, found):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        flags = flags.format(uid=os.geteuid(), name=Path("/proc/self/comm").read_text().strip())
        result = nhc(f"check_net_socket -l 127.0.0.1:{server.getsockname()[1]} {flags}", root=ROOT)
    assert (not result.failures and not result.unknowns) == found


def test_unwanted_sockets_are_counted(nhc, machine):
    machine.write("/proc/net/tcp", "heading\n")
    row = "0: 00000002 00000000 00010000 0001 01 {0} /run/a {0}\n"
    machine.write("/proc/net/unix", "heading\n" + row.format(1) + "rest of a name\n" + row.format(2))
    [failure] = nhc("check_net_socket -a -! -n odd -l '/run/a *' -s LISTENING").failures
    assert failure.status == 2
    assert failure.message == (
        'check_net_socket:  2 odd socket(s) found ((localaddr =~ "/run/a *") && (state =~ "LISTENING") (all) (NEGATED))'
    )

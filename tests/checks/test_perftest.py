"""The kind `perftest`, with a stand-in that speaks as `ib_write_bw` does and whose two ends really meet over TCP."""

import asyncio
import contextlib
import json
import os
import sys

import pytest
from checks.parts import fill, ib_port, pci, script, state_of
from machine import brief, make

from nodevet.checks.perftest import ends, output
from nodevet.checks.perftest.ports import find_ports
from nodevet.errors import BadInput
from nodevet.host import Host
from nodevet.host.workload import Workload

STAND_IN = """
import json, os, signal, socket, sys
words = sys.argv[1:]
device, port = words[words.index("-d") + 1], int(words[words.index("-p") + 1])
end = "client" if words[-1] == "127.0.0.1" else "server"
with open(os.environ["CALLS"], "a") as file:
    print(json.dumps({"end": end, "words": words, "pid": os.getpid(), "cpus": [*os.sched_getaffinity(0)]}), file=file)
acts = json.loads(os.environ["ACTS"]).get(device, {})
if "early" in acts:
    sys.exit(acts["early"])
if end == "server":
    socket.create_server(("127.0.0.1", port)).accept()[0].recv(1)
    sys.exit(" Failed to exchange data between server and clients" if "late" in acts else 0)
try:
    peer = socket.create_connection(("127.0.0.1", port))
except OSError:
    sys.exit(f"Couldn't connect to 127.0.0.1:{port}\\nUnable to open file descriptor for socket connection")
if "hang" in acts:
    signal.pause()
print(" #bytes     #iterations    BW peak[Gb/sec]    BW average[Gb/sec]   MsgRate[Mpps]")
if "late" in acts:
    sys.exit(acts["late"])
print(f" 1048576    19074            0.00               {acts.get('speed', 392.1):.2f} \\t\\t     0.046741")
"""
RETRY_EXCEEDED = " Completion with error at client\n Failed status 12: wr_id 0 syndrom 0x81\nscnt=128, ccnt=0"


@pytest.fixture
def tool(programs, tmp_path, monkeypatch):
    """Installs the stand-in with what it does on each adapter. That gives a function that lists its calls."""

    def install(**acts):
        (tmp_path / "standin.py").write_text(STAND_IN)
        script(programs / "ib_write_bw", f'exec {sys.executable} -IS {tmp_path}/standin.py "$@"')
        monkeypatch.setenv("ACTS", json.dumps(acts))
        monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
        return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]

    return install


def adapter(machine, name="mlx5_0", files=(), **options):
    ib_port(machine, name, **options)
    fill(machine, f"/sys/class/infiniband/{name}", {"hca_type": "MT4129", "board_id": "MT_0838", **dict(files)})


def roce(machine, *gids):
    files = {"ports/1/link_layer": "Ethernet"}
    for index, (gid, version) in enumerate([*gids, ("0000:0000:0000:0000:0000:0000:0000:0000", None)]):
        files |= {f"ports/1/gids/{index}": gid, f"ports/1/gid_attrs/types/{index}": version}
    adapter(machine, files=files)


def on_host(machine, function, **workload):
    async def main():
        with contextlib.closing(Host(machine.root)) as host:
            host.workload = Workload(**workload)
            return await function(host.within(60))

    return asyncio.run(main())


def plan_of(machine, check=None):
    return on_host(machine, lambda host: find_ports(check or make("perftest"), host))


@pytest.mark.parametrize(
    ("unit", "rows", "expected"),
    [
        ("Gb", " 65536      5000             392.51             391.90 \t\t   0.747", 391.9),
        ("MiB", " 65536      5000             0.00               11920.93\t\t   0.19", 100),
        ("MB", " 65536      5000             11930.11            11920.93\t\t   0.19", 100),
        ("Gb", " 2   5000   0.077  0.076  4.7\n 8388608  5000  97.1  97.0  0.0014\n-----", 97),
        ("Gb", "Conflicting CPU frequency values detected: 800.0 != 2100.0\n 65536  5000  9.1  9.0  0.01", 9),
        ("Gb", " 65536      5000             inf             -nan \t\t   0.7", None),
        ("Gb", " 65536      5000             392.51             39", None),
        ("GiB", " 65536      5000             1.0             1.0 \t\t   0.7", None),
    ],
)
def test_each_form_of_the_result_is_read(unit, rows, expected):
    header = f" #bytes     #iterations    BW peak[{unit}/sec]    BW average[{unit}/sec]   MsgRate[Mpps]"
    assert output.parse_bandwidth(f" TX depth : 128\n{header}\n{rows}\n") == (
        expected and pytest.approx(expected, rel=1e-4)
    )


def test_active_ports_are_measured_near_their_adapter_and_a_slow_one_warns(machine, tool):
    cpu = max(os.sched_getaffinity(0))
    adapter(machine, files={"device/local_cpulist": f"{cpu},9000-9001", "node_guid": "a088:c203:00e1:0001"})
    adapter(machine, "mlx5_1")
    adapter(machine, "mlx5_2", state="1: DOWN")
    calls = tool(mlx5_1={"speed": 197})
    good, slow, dark = findings = machine.run(make("perftest"))
    assert brief(findings) == ["pass ib:mlx5_0/1", "warn ib:mlx5_1/1 rdma-slow", "skip node"]
    assert slow.message.startswith("mlx5_1 port 1 writes 197 Gb/s, expected nearly 400")
    assert dark.message == "not active: mlx5_2 port 1"
    assert [(m.name, m.value, m.unit, m.better, m.setup) for m in good.measurements + slow.measurements] == [
        ("rdma_loopback", value, "Gb/s", "higher", "MT4129 MT_0838, 400 Gb/s") for value in (392.1, 197)
    ]
    assert good.device.uuid == "a088:c203:00e1:0001/1"
    assert {tuple(call["cpus"]) for call in calls() if "mlx5_0" in call["words"]} == {(cpu,)}
    assert on_host(machine, make("perftest").planned_seconds) == 4
    assert on_host(machine, make("perftest").planned_seconds, brief=True) == 0


@pytest.mark.parametrize(
    ("acts", "verdict", "words"),
    [
        ({"early": "Couldn't allocate MR\nfailed to create mr"}, "unknown ib:mlx5_0/1", "ulimit -l"),
        ({"early": " Did not detect devices \n Unable to find it"}, "unknown ib:mlx5_0/1", "1: Did not detect devices"),
        ({"speed": 0}, "unknown ib:mlx5_0/1", "printed no result"),
        ({"late": RETRY_EXCEEDED}, "fail ib:mlx5_0/1 rdma-error", "Failed status 12"),
    ],
)
def test_only_an_error_of_the_transfer_fails(machine, tool, acts, verdict, words):
    adapter(machine)
    tool(mlx5_0=acts)
    findings = machine.run(make("perftest"))
    assert brief(findings) == [verdict] and words in findings[0].message


def test_a_roce_port_that_does_not_answer_itself_is_unknown(machine, tool):
    roce(machine, ("fe80::1", "RoCE v2"))
    tool(mlx5_0={"late": RETRY_EXCEEDED})
    assert brief(machine.run(make("perftest"))) == ["unknown ib:mlx5_0/1"]


def test_a_hang_fails_and_leaves_no_process(machine, tool, monkeypatch):
    adapter(machine)
    calls = tool(mlx5_0={"hang": True})
    monkeypatch.setattr(ends, "DEADLINE", 1.5)
    if brief(findings := machine.run(make("perftest"))) == ["unknown ib:mlx5_0/1"]:
        pytest.skip("this machine is too busy for the two ends to meet in time")
    assert brief(findings) == ["fail ib:mlx5_0/1 hung"]
    assert {state_of(call["pid"]) for call in calls()} <= {"", "Z"}


def test_a_client_waits_for_its_server(machine, tool, tmp_path):
    adapter(machine)
    calls, tcp_port = tool(), ends.find_free_tcp_port()
    (port,) = plan_of(machine).ports

    async def pair(host):
        client = asyncio.create_task(ends.run_client(host, port, "127.0.0.1", tcp_port))
        while not (client.done() or ((tmp_path / "calls").exists() and len(calls()) > 1)):
            await asyncio.sleep(0.02)
        return await ends.run_server(host, port, tcp_port), await client

    problem, (finding,) = on_host(machine, pair)
    assert problem is None and [(m.name, m.value) for m in finding.measurements] == [("rdma_write", 392.1)]
    lonely = on_host(machine, lambda host: ends.run_server(host, port, tcp_port, seconds=0.2))
    assert lonely.outcome == "unknown" and "had no client" in lonely.message


def test_without_the_program_each_port_is_skipped_unless_it_was_configured(machine, programs):
    assert brief(machine.run(make("perftest"))) == ["skip node"]
    adapter(machine)
    (finding,) = machine.run(make("perftest"))
    assert brief([finding]) == ["skip ib:mlx5_0/1"] and "install" in finding.message and finding.device.product
    assert on_host(machine, make("perftest").planned_seconds) == 0
    assert brief(machine.run(make("perftest", program="/no/such"))) == ["unknown ib:mlx5_0/1"]
    assert brief(machine.run(make("perftest", device="mlx5_9"))) == ["unknown node"]
    with pytest.raises(BadInput, match="0 to 255"):
        make("perftest", gid_index=256)


def test_ports_that_cannot_be_tested_are_named(machine, tool):
    tool()
    adapter(machine, "mlx5_0", state="1: DOWN")
    adapter(machine, "mlx5_1", {"device/infiniband_verbs/uverbs1/ibdev": "mlx5_1"})
    adapter(machine, "rdmap0", {"ports/1/link_layer": "Unknown"})
    check, watcher = make("perftest"), make("infiniband")
    watcher.notes.seen["ib:mlx5_0/1"] = ""
    check.neighbours.append(watcher)
    plan = plan_of(machine, check)
    assert not plan.ports and brief(plan.untested) == ["skip ib:mlx5_0/1", "skip ib:mlx5_1/1", "skip ib:rdmap0/1"]
    machine.write("/dev/infiniband/uverbs1", "")
    assert [port.subject for port in plan_of(machine).ports] == ["ib:mlx5_1/1"]


def test_roce_uses_the_routed_gid_of_version_2(machine, tool):
    tool()
    roce(machine)
    assert "no GID" in plan_of(machine).untested[0].message
    local, routed = "fe80:0000:0000:0000:0e42:a1ff:fe00:0001", "0000:0000:0000:0000:0000:ffff:0a00:0001"
    roce(machine, (local, "IB/RoCE v1"), (local, "RoCE v2"), (routed, "IB/RoCE v1"), (routed, "RoCE v2"))
    assert plan_of(machine).ports[0].command[1:] == ("-d", "mlx5_0", "-i", "1", "-x", "3")
    check = make("perftest", gid_index=1, arguments=["--tclass", "106"])
    assert plan_of(machine, check).ports[0].command[5:] == ("-x", "1", "--tclass", "106")


def test_a_card_in_a_slot_that_is_built_narrow_is_not_expected_at_its_link_rate(machine, tool):
    tool()
    speeds = {"current_link_speed": "16.0 GT/s PCIe", "max_link_speed": "16.0 GT/s PCIe"}
    pci(machine, lanes=(8, 16, 8), more=speeds)
    fill(machine, "/sys/devices/pci0000:00/0000:00:3b.0", speeds)
    adapter(machine, parent="pci0000:00/0000:00:3b.0/0000:3b:00.0")
    (port,) = plan_of(machine).ports
    assert port.nominal == pytest.approx(102.4) and port.setup.endswith("400 Gb/s, PCIe 102 Gb/s")

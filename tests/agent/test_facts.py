"""What an agent tells the hub about its hardware and its configuration."""

import asyncio

import pytest
from checks.parts import GIB, block, cpus, fill, ib_port, interface, memory, pci

from nodevet.agent import settings
from nodevet.agent.fleet import config_digests
from nodevet.host import Host, facts


def read(machine):
    async def main():
        host = Host(machine.root)
        try:
            return await facts.read_facts(host)
        finally:
            host.close()

    return asyncio.run(main())


def test_the_facts_of_a_node(machine):
    assert read(machine) == ({}, False)  # with no sysfs, nothing is counted as 0
    machine.write("/proc/sys/kernel/osrelease", "6.8.0-45\n")
    machine.write("/proc/cpuinfo", "model name\t: Xeon 8480C\n")
    fill(machine, "/sys/class/dmi/id", {"product_name": "XE9680", "bios_version": "2.3.5"})
    fill(machine, "/sys/module/nvidia", {"version": "580.65.06"})
    fill(machine, "/sys/class/nvme/nvme0", {"state": "live", "model": "PM1743   ", "firmware_rev": "OPPA4B5Q "})
    fill(machine, "/sys/block/sda/device", {"vendor": "ATA", "model": "MZ7L3", "rev": "J004"})
    memory(machine, total=2015.4 * GIB)
    cpus(machine, 2, 4, 8)
    pci(machine, more={"current_link_speed": "2.5 GT/s PCIe"})
    pci(machine, "0000:4c:00.0", lanes=(8, 16, 16))
    pci(machine, "0000:5d:00.0", "15b3:1021", "020700")
    for number, options in enumerate(({}, {"rate": "200 Gb/sec (2X NDR)"}, {"state": "1: DOWN", "rate": "10 Gb/sec"})):
        ib_port(machine, f"mlx5_{number}", **options)
        fill(
            machine, f"/sys/class/infiniband/mlx5_{number}", {"board_id": "MT_838", "fw_ver": f"28.{39 + number // 2}"}
        )
    interface(machine, "eth0")
    interface(machine, "veth1", parent="virtual")

    assert read(machine).facts == {
        "kernel": "6.8.0-45",
        "system": "XE9680",
        "BIOS": "2.3.5",
        "driver": "580.65.06",
        "CPUs": "8",
        "CPU model": "Xeon 8480C",
        "memory": "2015 GiB",
        "GPU id": "10de:2330",
        "GPUs": "2",
        "GPU PCIe width": "x16, but 1 at x8",
        "NIC PCIe width (15b3:1021)": "x16",
        "adapter firmware (MT_838)": "28.39 and 28.40",
        "InfiniBand ports": "3, of which 1 down",
        "InfiniBand rate": "400 Gb/s, but 1 at 200 Gb/s",
        "Ethernet ports": "1",
        "Ethernet rate": "25 Gb/s",
        "drives": "2",
        "drive firmware (PM1743)": "OPPA4B5Q",
        "drive firmware (MZ7L3)": "J004",
        "devices of GPU PCIe width": "gpu:0000:4c:00: x8",
        "devices of adapter firmware (MT_838)": "mlx5_2: 28.40",
        "devices of InfiniBand ports": "mlx5_2 port 1: down",
        "devices of InfiniBand rate": "mlx5_1 port 1: 200 Gb/s",
    }
    ib_port(machine, "mlx5_1", rate="")
    assert "InfiniBand rate" not in read(machine).facts


def test_a_source_that_hangs_costs_only_its_own_facts(machine, monkeypatch):
    monkeypatch.setattr(facts, "TIMEOUT", 0.5)
    memory(machine)
    ib_port(machine)
    block(machine, "/sys/class/infiniband/mlx5_0/fw_ver")
    assert read(machine) == ({"memory": "64 GiB"}, True)


@pytest.fixture
def digests(tmp_path):
    def digest(node, text):
        (folder := tmp_path / node).mkdir(exist_ok=True)
        (folder / "nodevet.toml").write_text(text.replace("NODE", node).replace("HERE", str(folder)))
        found = config_digests.digest_tables(settings.load(folder / "nodevet.toml", node=node))
        return {name.removeprefix("config "): value.split()[0] for name, value in found.items()}

    return digest


CONFIG = """
[agent]
state_dir = "HERE/state"
mirror = "/shared/NODE.json"
[fleet]
endpoint = "hub:7443"
cert = "NODE.pem"
[notify]
urls = "slack://SECRET/NODE"
[checks.own]
kind = "script"
command = ["HERE/check.sh", "--out=/scratch/NODE", "SECRET"]
every = 60
groups = ["host", "mine"]
[checks.nhc]
kind = "nhc"
lines = ["* || check_hw_cpuinfo 2 4 8", "* || check_hw_swap 0 1G"]
"""


def test_only_what_is_in_effect_makes_a_difference(digests):
    respelled = """
# A comment
[checks.nhc]
lines = ["# another", "* || check_hw_swap 0 1G", "n* || check_hw_cpuinfo 2 4 8"]
kind = "nhc"
[checks.own]
hosts = "n[1-9]"
groups = "mine,host"
Every = "1m"
fail-after = 2
command = "HERE/check.sh --out=/scratch/NODE SECRET"
kind = "script"
[checks.elsewhere]
kind = "script"
command = "true"
hosts = "login*"
[notify]
urls = "slack://OTHER"
[fleet]
token_file = "token"
endpoint = "other:7443"
[agent]
mirror = "/elsewhere"
root = "HERE"
"""
    assert digests("n1", CONFIG) == digests("n2", respelled)
    assert "SECRET" not in str(digests("n1", CONFIG))


@pytest.mark.parametrize(
    ("old", "new", "tables"),
    [
        ("every = 60", "every = 61", {"checks.own"}),
        ("every = 60", "enabled = false", {"checks.own"}),
        ("every = 60", 'every = 60\ncodes = { x = "ignore" }', {"checks.own"}),
        ("0 1G", "0 2G", {"checks.nhc"}),
        ("[agent]", '[agent]\nmode = "observe"', {"agent"}),
        ("[agent]", '[repair]\nidle_command = "true"\n[agent]', {"repair"}),
    ],
)
def test_a_change_shows_in_its_own_table(digests, old, new, tables):
    ours, theirs = digests("n1", CONFIG), digests("n2", CONFIG.replace(old, new))
    assert {name for name, _ in ours.items() ^ theirs.items()} == tables


def test_checks_beyond_the_limit_share_a_digest(digests):
    many = "".join(f'[checks.x{number:03}]\nkind = "script"\ncommand = "true"\n' for number in range(300))
    ours, theirs = digests("n1", many), digests("n2", many + "every = 5")
    assert len(ours) < 130
    assert {name for name, _ in ours.items() ^ theirs.items()} == {"checks (the rest)"}

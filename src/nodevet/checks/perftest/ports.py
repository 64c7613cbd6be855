"""Finds the RDMA ports that `ib_write_bw` can test, and how to run it on each."""

import ipaddress
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nodevet.checks.active.tools import find_tool
from nodevet.checks.base import skipped, unknown
from nodevet.host import Host, Unreadable, pci, rdma
from nodevet.host.view import Folder
from nodevet.model import Device, Finding, Subject

if TYPE_CHECKING:
    from nodevet.checks.perftest.check import Perftest

PROGRAM = "ib_write_bw"
_PCIE_PAYLOAD = 0.8  # the share of a PCIe link's raw rate that is left for data


class TargetPort(Struct, frozen=True, kw_only=True):
    """A port to test."""

    subject: str
    name: str  # for messages
    link_layer: str  # InfiniBand or Ethernet
    device: Device
    setup: str
    nominal: float | None  # Gb/s: the link's rate, or what the card's slot is built for if that is less
    cpus: str  # those of the adapter's NUMA node, as the kernel lists them; empty if it doesn't say
    command: tuple[str, ...]  # the program, with the arguments that choose this port


class PortPlan(NamedTuple):
    ports: list[TargetPort]
    untested: list[Finding]  # `skip` or `unknown`, for what is left out. There is one at least if `ports` is empty


async def find_ports(check: "Perftest", host: Host) -> PortPlan:
    """Lists the ports to test, in the order of their names. It loads nothing."""
    found = [port for port in await rdma.ports(host, check.device, counters=False) if check.device or port.for_jobs]
    missing = [name for name in check.device if name not in {port.device for port in found}]
    plan = PortPlan([], [unknown(Subject.NODE, f"there is no adapter {name}") for name in missing])
    if not found:
        return plan if missing else PortPlan([], [skipped("no InfiniBand or RoCE adapter")])
    program = await _find_program(check, host) if any(port.up for port in found) else ""
    dark = []
    for port in found:
        subject = f"ib:{port.device}/{port.number}"
        # A device that is skipped keeps a run from being a pass, which a port that is dark by design must not do.
        if not (port.up or check.device or any(subject in other.notes.seen for other in check.neighbours)):
            dark.append(str(port))
            continue
        adapter = await _read_adapter(host, port)
        if why := await _find_obstacle(check, host, port, adapter):
            finding = skipped(why, subject)
        elif isinstance(program, Finding):
            finding = replace(program, subject=subject)
        else:
            plan.ports.append(await _make_target(check, host, port, adapter, program))
            continue
        plan.untested.append(replace(finding, device=_identify(port, adapter)))
    if dark:
        plan.untested.append(skipped(f"not active: {', '.join(dark)}"))
    return plan


async def _find_program(check: "Perftest", host: Host) -> str | Finding:
    """The program's path, or what to say of each port for lack of it."""
    try:
        if path := await find_tool(host, check.program or PROGRAM):
            return path
    except Unreadable as error:
        return unknown(Subject.NODE, str(error))
    if check.program:
        return unknown(Subject.NODE, f"cannot run {check.program}: no such program")
    return skipped(f"{PROGRAM} was not found; install the package perftest, or set `program`")


async def _read_adapter(host: Host, port: rdma.RdmaPort) -> Folder:
    names = ["node_guid", "node_type", "hca_type", "device/local_cpulist", "device/infiniband_verbs/*/ibdev"]
    if port.link_layer == "Ethernet":
        names += [f"ports/{port.number}/gids/*", f"ports/{port.number}/gid_attrs/types/*"]
    for adapter in await host.folders(f"/sys/class/infiniband/{port.device}", *names):
        return adapter
    raise Unreadable(f"{port.device} has just gone")


async def _find_obstacle(check: "Perftest", host: Host, port: rdma.RdmaPort, adapter: Folder) -> str | None:
    """Why the port can't be tested, if it can't."""
    if not port.up:
        return f"{port} is {port.state or 'unreadable'}"
    is_usual = port.link_layer in ("InfiniBand", "Ethernet", "") and "RNIC" not in adapter.files.get("node_type", "")
    if not (is_usual or check.device):
        return f"{port} is neither InfiniBand nor RoCE; to test it, set `device` and `arguments`"
    verbs = [name.split("/")[2] for name in adapter.files if name.startswith("device/infiniband_verbs/")]
    if verbs and not any([await host.folders(f"/dev/infiniband/{name}") for name in verbs]):
        return f"{port} is not ours to use: there is no /dev/infiniband/{verbs[0]}"
    if check.gid_index is None and any("/gids/" in name for name in adapter.files) and _choose_gid(adapter) is None:
        return f"{port} has no GID; give its network interface an address"
    return None


def _choose_gid(adapter: Folder) -> int | None:
    """The index of the GID that is likeliest to reach another node. Index 0 is RoCE v1, which no router passes."""
    ranks = {}
    for name, text in adapter.files.items():
        folder, _, index = name.partition("/gids/")
        try:
            address = ipaddress.IPv6Address(text)
        except ValueError:
            continue
        if index.isdecimal() and int(address) & (1 << 64) - 1:  # else the entry is empty
            is_v2 = "v2" in adapter.files.get(f"{folder}/gid_attrs/types/{index}", "")
            is_routed = not (address.ipv4_mapped or address).is_link_local
            ranks[int(index)] = is_v2, is_routed, bool(address.ipv4_mapped), -int(index)
    return max(ranks, key=lambda index: ranks[index], default=None)


def _identify(port: rdma.RdmaPort, adapter: Folder) -> Device:
    guid = adapter.files.get("node_guid", "")
    model = " ".join(filter(None, (adapter.files.get("hca_type") or port.function.id.strip(":"), port.board)))
    return Device(f"{guid}/{port.number}" if guid.strip("0:") else "", product=model)


async def _make_target(check: "Perftest", host: Host, port: rdma.RdmaPort, adapter: Folder, program: str) -> TargetPort:
    gid = _choose_gid(adapter) if check.gid_index is None or port.link_layer != "Ethernet" else check.gid_index
    choice = ("-d", port.device, "-i", str(port.number), *(() if gid is None else ("-x", str(gid))))
    device, slot = _identify(port, adapter), await _find_slot_rate(host, port, adapter)
    rate = port.rate and f"{port.rate:g} Gb/s"
    setup = (device.product, port.link_layer, rate, slot and f"PCIe {slot:.0f} Gb/s", " ".join(check.arguments))
    return TargetPort(
        subject=f"ib:{port.device}/{port.number}",
        name=str(port),
        link_layer=port.link_layer,
        device=device,
        setup=", ".join(str(part) for part in setup if part),
        nominal=port.rate and min(port.rate, slot or port.rate),
        cpus=adapter.files.get("device/local_cpulist", ""),
        command=(program, *choice, *check.arguments),
    )


async def _find_slot_rate(host: Host, port: rdma.RdmaPort, adapter: Folder) -> float | None:
    """The Gb/s that the PCIe links above an adapter are built for, whatever they have trained to."""
    if not (address := port.function.address):
        return None
    links = (await pci.paths_at(host, {address: adapter.target.parent.parent}))[address]
    rates = [link.possible * link.possible_speed for link in links if link.possible and link.possible_speed]
    return min(rates) * _PCIE_PAYLOAD if rates else None

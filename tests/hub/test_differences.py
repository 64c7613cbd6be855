"""Which nodes differ from their peers: on the hub's records, and then with a real hub and real agents."""

import json
from datetime import UTC, datetime

import pytest
from agents import until
from checks.parts import ib_port, pci
from gpu.conftest import library, outside_any_job  # noqa: F401
from gpu.standin import NOT_LOADED, StandIn
from hubs import fault
from machine import Machine
from msgspec.structs import replace

from nodevet.api.fleet import DRIVER, GPU_COUNT, NoteRequest
from nodevet.api.insights import Differences
from nodevet.cli.fleet_inventory import _difference_lines
from nodevet.hub import differences
from nodevet.hub.page import render, shared
from nodevet.hub.records import NODES, NodeRecord
from nodevet.hub.storage import View
from nodevet.model import Fault, Gpu, State, Verdict

NOW = datetime(2027, 1, 1, tzinfo=UTC)
FACTS = {"system": "XE9680", "CPU model": "Xeon", "kernel": "6.8", "memory": "2015 GiB", "config agent": "aa"}


def node(facts=(), *, gpus=8, model="H100", driver="580", vbios="96", old=False, codes=(), silent=False):
    listed = tuple(Gpu(f"gpu:0000:0{n}:00", State.HEALTHY, f"GPU-{n}", n, model, vbios=vbios) for n in range(gpus))
    fields = (fault(code, subject="gpu:0000:00:00") for code in codes)
    faults = tuple(Fault(since=NOW, **{key: each[key] for key in each.keys() - {"ago"}}) for each in fields)
    told = FACTS | ({"GPU id": model.lower()} if model else {}) | dict(facts)
    return NodeRecord(
        verdict=Verdict(node="", state=State.HEALTHY, gpus=listed, faults=faults),
        since=NOW,
        labels={DRIVER: driver} if gpus else {},
        facts={} if old else {name: value for name, value in told.items() if value},
        version="0.1.0" if old else "0.2.0",
        silent=silent,
    )


def fleet(usual=5, **others):
    view = View()
    view.apply({NODES: {f"gpu{n}": node() for n in range(1, usual + 1)} | others})
    return view


def found(view, names=None, **options):
    return {
        each.fact: (each.undecided or each.expected.value, {side.value: side.hosts for side in each.values})
        for each in differences.find_differences(view, names, **options).differences
    }


def test_other_hardware_and_unread_facts_are_no_difference():
    view = fleet(
        cpu1=node({"kernel": "5.4"}, gpus=0, model=""),
        a1=node(model="A100", driver="535"),
        dgx1=node({"system": "DGX", "kernel": "5.15"}),
        blind=node({"kernel": "", "system": "", "config agent": ""}),
        less=node({"memory": "2009 GiB"}),
    )
    assert found(view) == {}
    assert {group.hardware: group.count for group in differences.find_differences(view).groups} == {
        "H100, Xeon, XE9680": 7,
        "A100, Xeon, XE9680": 1,
        "H100, Xeon, DGX": 1,
        "no GPUs, Xeon, XE9680": 1,
    }


def test_a_node_that_lost_something_stays_among_its_peers():
    view = fleet(
        seven=node(gpus=7),
        missing=node(codes=["gpu-missing"]),
        dimm=node({"memory": "1952 GiB"}),
        dead=node({"GPUs": "8", "kernel": "6.9"}, gpus=0),
        stale=node({"driver": "590"}, codes=["driver-mismatch"]),
        offbus=node({"kernel": "6.9"}, gpus=0, model="", codes=["gpu-count"]),
        unloaded=node({"GPUs": "8"}, gpus=1, driver="570", codes=["gpu-missing"]),
        a1=node({"GPUs": "8"}, model="A100"),
    )
    assert found(view) == {
        "GPUs": ("8", {"7": "missing,seven"}),
        "memory": ("2015 GiB", {"1952 GiB": "dimm"}),
        "kernel": ("6.8", {"6.9": "dead,offbus"}),
        "driver": ("580", {"590": "stale"}),
    }


def test_an_old_agent_is_compared_by_its_verdict():
    larger = {f"dgx{n}": node({"system": "DGX"}, vbios="97", driver="570") for n in range(9)}
    view = fleet(**larger, gpu6=node(old=True, vbios="97", driver="570", gpus=7, silent=True))
    assert {fact: sides for fact, (_, sides) in found(view).items()} == {
        "driver": {"570": "gpu6"},
        "GPUs": {"7": "gpu6"},
        "nodevet version": {"0.1.0": "gpu6"},
        "VBIOS": {"97": "gpu6"},
    }
    answer = differences.find_differences(view)
    assert answer.hosts == answer.silent == answer.without_facts == "gpu6"


def test_without_a_majority_nobody_is_blamed():
    assert found(fleet(1, b=node(driver="570"))) == {"driver": ("too few peers", {"570": "b", "580": "gpu1"})}
    view = fleet(2, b1=node(driver="570"), b2=node(driver="570"))
    assert found(view, ["b1"]) == {"driver": ("no majority", {"570": "b1", "580": ""})}
    assert not differences.find_differences(view).hosts and not differences.differences_by_node(view)


def test_named_nodes_are_compared_with_the_whole_fleet():
    view = fleet(**{f"rack{n}": node(driver="570") for n in (1, 2, 3)}, odd=node({"kernel": "5.4"}))
    assert found(view, ["rack1", "rack2", "rack3"]) == {"driver": ("580", {"570": "rack[1-3]"})}
    assert found(view, ["gpu1"]) == {}
    assert differences.differences_of(view, "odd") == ("kernel: 5.4, while 8 peers have 6.8",)


def test_the_devices_that_differ_are_named_and_not_compared():
    def slow(port):
        return node({"rate": "400, but 1 at 200", "devices of rate": f"{port}: 200"})

    mixed = node()
    *same, last = mixed.verdict.gpus
    mixed = replace(mixed, verdict=replace(mixed.verdict, gpus=(*same, replace(last, vbios="95"))))
    usual = {f"u{n}": node({"rate": "400"}) for n in range(5)}
    view = fleet(0, **usual, s1=slow("ib0"), s2=slow("ib3"), s3=slow("ib0"), seven=node(gpus=7), mixed=mixed)
    assert [line for each in differences.find_differences(view).differences for line in _difference_lines(each)] == [
        "seven  GPUs: 7, while 9 peers have 8",
        "- on seven, gpu:0000:07:00: missing",
        "s[1-3]  rate: 400, but 1 at 200, while 5 peers have 400",
        "- on s[1,3], ib0: 200",
        "- on s2, ib3: 200",
        "mixed  VBIOS: 95 and 96, while 9 peers have 96",
        "- on mixed, gpu:0000:07:00: 95",
    ]
    assert differences.differences_of(view, "s2") == ("rate: 400, but 1 at 200, while 5 peers have 400 (ib3: 200)",)


def test_the_configuration_is_compared_by_table_and_not_for_guests():
    view = fleet(3, b=node({"config agent": "bb", "config checks.own": "cc"}), c=node({"config agent": "dd aa"}))
    assert differences.differences_by_node(view) == {
        "b": (
            "configuration: [agent] differs from that of 4 peers",
            "configuration: has [checks.own], which 4 peers lack",
        )
    }
    assert found(view, guest=True) == differences.differences_by_node(view, guest=True) == {}
    page = render.panel("differences_page", shared.fleet_differences(view, guest=False), template="details.html")
    assert "Configuration: [agent] differs from that of 4 peers, on 1 node" in page and "<code>bb" not in page


def test_the_page_may_break_a_host_list_at_its_commas_and_keeps_it_text():
    assert "gpu[01,<wbr>&lt;b&gt;]" in render.panel("hosts", "gpu[01,<b>]", False, False, template="parts.html")


def test_the_command(lite_hub):
    lite_hub.start()
    for name, driver in {"n1": "580", "n2": "580", "n3": "570\x1b[2J", "n4": "580"}.items():
        lite_hub.node(name, labels={DRIVER: driver, GPU_COUNT: "4" if name < "n3" else "8"})
    lite_hub.node("login")
    lite_hub.client.change_notes(NoteRequest(hosts="n3", text="OPS-7"))
    done = lite_hub.cli("diff")
    *lines, note = done.stdout.splitlines()
    assert done.returncode == 0 and "OPS-7" in note
    assert lines == [
        "GPUs of unknown model (4 nodes)",
        "  n3  driver: 570, while 3 peers have 580",
        "  GPUs: no majority, so none is called wrong",
        "  - 4 on 2 nodes: n[1-2]",
        "  - 8 on 2 nodes: n[3-4]",
        "no GPUs (1 node)",
        "  too few peers to compare: login",
        "Compared only by GPUs, driver and version, as their agents tell no more: login,n[1-4]",
        "",
    ]
    assert json.loads(lite_hub.cli("diff", "N3", "--json").stdout)["hosts"] == "n3"


@pytest.mark.usefixtures("outside_any_job")
def test_real_agents_tell_their_facts_and_each_change(lite_hub, new_agent, library, tmp_path):  # noqa: F811
    def start(name):
        nvml, agent = StandIn(tmp_path / name, count=2, library=library), lite_hub.enrol(new_agent(), name)
        machine = Machine(tmp_path / f"{name}-root")
        machine.write("/proc/sys/kernel/osrelease", "6.9" if name == "n4" else "6.8")
        ib_port(machine)
        for each in nvml.gpus:
            pci(machine, f"{each['address']}.0")
        if name == "n4":
            nvml.driver(error=NOT_LOADED)
        agent.options["root"], agent.env = machine.root, nvml.env
        agent.check("gpu", "gpu")
        agent.switch()
        return nvml, machine, agent.start(settled=False)

    def shows(**expected):
        def now():
            answer = lite_hub.client.get("diff", Differences)
            said = {each.fact: each.values[0].hosts for each in answer.differences if each.expected}
            return [group.count for group in answer.groups], answer.without_facts, said

        until(lambda: now() == ([4], "", {"kernel": "n4"} | expected), f"the differences {expected}")

    lite_hub.start()
    (nvml, machine, agent), *_ = map(start, ("n1", "n2", "n3", "n4"))
    shows()
    agent.checks["probe"]["every"] = "2h"
    agent.reload()
    shows(**(changes := {"config checks.probe": "n1"}))
    ib_port(machine, rate="200 Gb/sec (2X NDR)")
    nvml.set(1, links=(1,) * 17 + (0,))
    agent.client.run()
    shows(**changes, **{"InfiniBand rate": "n1", "NVLinks of each GPU": "n1"})
    answer = lite_hub.client.get("diff", Differences, hosts="n1")
    assert {"gpu:0000:2a:00: 17": "n1"} in [each.values[0].devices for each in answer.differences]

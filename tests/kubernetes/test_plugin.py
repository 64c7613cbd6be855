"""A real agent, with stand-ins for NVML and the kubelet."""

import json
import os
import signal

import grpc
import pytest
from agents import until
from checks.parts import fill, link
from floods import as_root
from gpu.kubelet import Kubelet
from gpu.standin import BUSES, COMPILER, LOST, StandIn, build
from nvrx_caller import ask_nvrx

from nodevet.api import nvhcd_pb2

SIZES = {"1g.10gb": (16, 1, 1, 0, 1, 0, 1, 1, 9984), "3g.40gb": (60, 3, 3, 0, 3, 0, 3, 3, 40448)}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not COMPILER:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs a C compiler")
    return build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(agent, library, machine):
    nvml = StandIn(agent.folder / "driver/usr/lib64", library=library)
    agent.options |= {"root": machine.root, "driver_root": agent.folder / "driver"}
    agent.check("gpu", "gpu")
    return nvml


@pytest.fixture
def kubelet(agent):
    with Kubelet(agent.folder / "kubelet") as kubelet:
        agent.tables["kubernetes"] = kubelet.table
        yield kubelet


@pytest.fixture
def ids(nvml):
    return [gpu["uuid"] for gpu in nvml.gpus]


def started(agent, kubelet, **options):
    agent.tables["kubernetes"] |= options
    agent.start()
    (plugin := kubelet.plugin(options.get("resource", "nvidia.com/gpu"))).lacks()
    return plugin


def nvrx(agent):
    with grpc.insecure_channel(f"unix://{agent.socket}") as channel:
        reply = channel.unary_unary("/nvhcd.HealthCheckService/RunHealthCheck")(b"", timeout=30)
    reply = nvhcd_pb2.HealthCheckResponse.FromString(reply)
    output = json.loads(reply.output)
    return reply.success, output["failed_checks"], output["warnings"]


def slices(gpu, *profiles):
    return [
        {"uuid": f"MIG-{gpu}-{n}", "attributes": SIZES[profile], "gpu_instance": 7 + n, "compute_instance": 0}
        for n, profile in enumerate(profiles)
    ]


def test_health_follows_the_verdict_both_ways_and_nvrx_approves_a_pod_with_no_gpu(agent, nvml, kubelet, ids):
    probe = agent.switch()
    plugin = started(agent, kubelet)
    assert list(plugin.health) == ids
    sent = len(plugin.lists)
    nvml.set(3, links=(1,) * 17 + (0,))
    assert nvrx(agent) == (True, [], ["gpu"])
    plugin.lacks(ids[3])
    nvml.set(3, links=(1,) * 18)
    agent.client.run()
    plugin.lacks()
    assert len(plugin.lists) == sent + 2  # nothing is repeated

    probe.fail()
    assert nvrx(agent) == (False, ["probe"], [])
    plugin.lacks(*ids)
    probe.mend()
    assert nvrx(agent) == (True, [], [])
    plugin.lacks()

    nvml.set(3, error=LOST)  # which takes a reboot
    assert nvrx(agent)[:2] == (False, ["gpu"])
    plugin.lacks(*ids)


def test_nvrx_is_answered_for_the_pods_own_gpus(agent, nvml, kubelet, ids):
    started(agent, kubelet)
    nvml.set(3, links=(1,) * 17 + (0,))
    pods = ids[2], f"{ids[2]},{ids[3]}", "all"
    assert [ask_nvrx(agent.socket, {"NVIDIA_VISIBLE_DEVICES": pod}).success for pod in pods] == [True, False, False]


@pytest.mark.peer
@as_root
def test_and_by_its_device_nodes_where_no_variable_names_them(agent, nvml, kubelet):
    started(agent, kubelet)
    nvml.set(3, links=(1,) * 17 + (0,))

    def ask(gpu):
        urandom, node = f"/proc/{os.getpid()}/root/dev/urandom", f"/dev/nvidia{nvml.gpus[gpu]['minor']}"
        own_dev = f'mount -t tmpfs none /dev; ln -s {urandom} /dev; touch {node}; exec "$@"'
        env = {"NVIDIA_VISIBLE_DEVICES": "void", "PATH": os.defpath}
        return ask_nvrx(agent.socket, env, ["unshare", "--mount", "sh", "-ec", own_dev, "sh"]).success

    assert (ask(2), ask(3)) == (True, False)


def test_observe_mode_takes_out_only_gpus_that_are_gone(agent, nvml, kubelet, ids):
    agent.options["mode"] = "observe"
    plugin = started(agent, kubelet)
    nvml.set(3, remap_failed=1)
    nvml.set(5, error=LOST)
    gone = nvml.gpus.pop()
    nvml.write()
    assert "remap-failed" in {fault.code for fault in agent.client.run().faults}
    plugin.lacks(ids[5], ids[7])
    nvml.gpus.append(gone)
    nvml.write()
    agent.client.run()
    plugin.lacks(ids[5])
    assert {devices[3].health for devices in plugin.lists if devices} == {"Healthy"}


def test_faults_survive_restarts_also_of_a_gpu_that_is_gone(agent, nvml, kubelet, ids):
    plugin = started(agent, kubelet)
    nvml.xid(3, 95)
    plugin.lacks(ids[3])
    agent.stop(signal.SIGKILL)
    kubelet.forget()
    gone = nvml.gpus.pop()
    nvml.write()
    agent.start()
    (plugin := kubelet.plugin()).lacks(ids[3], ids[7])
    assert not any(devices[n].health == "Healthy" for devices in plugin.lists for n in (3, 7))
    assert len(list(kubelet.sockets.glob("nodevet-*"))) == 1  # the dead one's is cleared away

    kubelet.restart()
    (plugin := kubelet.plugin()).lacks(ids[3], ids[7])
    nvml.gpus.append(gone)
    nvml.swap(3)
    until(lambda: agent.client.run().state == "healthy")
    plugin.lacks()
    assert list(plugin.health) == [gpu["uuid"] for gpu in nvml.gpus]
    agent.stop()
    assert not list(kubelet.sockets.glob("nodevet-*"))


def test_numa_hints_preferences_and_the_default_grant(agent, nvml, kubelet, ids, machine):
    for n, gpu in enumerate(nvml.gpus):
        folder = f"/sys/devices/pci0000:00/{gpu['address']}.0"
        numa = "-1" if n == 7 else str(n // 4)
        fill(machine, folder, {"vendor": "0x10de", "device": "0x2330", "class": "0x030200", "numa_node": numa})
        link(machine, f"/sys/bus/pci/devices/{gpu['address']}.0", folder)
    for one, other in ((0, 5), (5, 0)):  # a bridge; the others are on switches
        nvml.set(one, peers=(BUSES[other],) * 18)
    plugin = started(agent, kubelet, resource="example.org/accelerator")
    assert [[node.ID for node in d.topology.nodes] for d in plugin.lists[-1]] == [[0]] * 4 + [[1]] * 3 + [[]]

    def preferred(available, size, required=()):
        chosen = plugin.prefer([ids[n] for n in available], size, [ids[n] for n in required])
        return sorted(map(ids.index, chosen))

    assert plugin.options.get_preferred_allocation_available
    assert preferred(range(8), 2, [0]) == [0, 5]  # NVLink counts for more than NUMA
    assert preferred([1, 4, 6, 7], 2) == [4, 6]
    assert preferred([1, 2, 4], 1) == [4]  # it leaves the pair whole
    assert preferred([1, 2], 5) == [1, 2]

    grant = plugin.allocate(ids[5], ids[0])
    assert grant.envs == {"NVIDIA_VISIBLE_DEVICES": f"{ids[5]},{ids[0]}"}
    assert not grant.devices and not grant.cdi_devices
    with pytest.raises(grpc.RpcError, match=r"example\.org/accelerator has no device 'GPU-0'"):
        plugin.allocate(ids[0], "GPU-0")


def test_replicas_and_grants_by_device_nodes_and_cdi(agent, nvml, kubelet, ids, machine):
    nvml.set(2, minor=11)
    agent.options["driver_root"] = machine.path("/run/nvidia/driver")
    agent.env |= nvml.env
    plugin = started(agent, kubelet, replicas=3, allocate_by=["device_nodes", "cdi"])
    assert list(plugin.health) == [f"{uuid}::{n}" for uuid in ids for n in range(3)]
    assert len({name.partition("::")[0] for name in plugin.prefer(plugin.health, 8)}) == 8
    with pytest.raises(grpc.RpcError, match="there is no dev/nvidiactl"):
        plugin.allocate(f"{ids[2]}::0")

    for folder in ("/run/nvidia/driver/dev", "/dev"):
        fill(machine, folder, {"nvidiactl": "", "nvidia-uvm": ""})
        grant = plugin.allocate(f"{ids[2]}::0", f"{ids[2]}::2")
        expected = [(f"/dev/{name}", f"{folder}/{name}", "rw") for name in ("nvidiactl", "nvidia-uvm", "nvidia11")]
        assert [(node.container_path, node.host_path, node.permissions) for node in grant.devices] == expected
    assert [cdi.name for cdi in grant.cdi_devices] == [f"nvidia.com/gpu={ids[2]}"]
    assert grant.envs == {"NVIDIA_VISIBLE_DEVICES": "void"}

    nvml.xid(2, 95)
    plugin.lacks(*(f"{ids[2]}::{n}" for n in range(3)))


def test_a_fault_marks_every_mig_device_of_its_gpu(agent, nvml, kubelet, ids, machine):
    nvml.set(0, mig=1, slices=slices(0, "1g.10gb", "1g.10gb", "3g.40gb"))
    nvml.set(1, mig=1, slices=slices(1, "1g.10gb"))
    fill(machine, "/dev", {"nvidiactl": ""})
    machine.write("/proc/driver/nvidia-caps/mig-minors", "config 1\ngpu0/gi8/access 75\ngpu0/gi8/ci0/access 76\n")
    agent.checks["gpu"]["mig_strategy"] = "mixed"
    whole = started(agent, kubelet, allocate_by=["env", "device_nodes"])
    small, large = (kubelet.plugin(f"nvidia.com/mig-{profile}") for profile in SIZES)
    small.lacks()
    assert (list(whole.health), list(small.health)) == (ids[2:], ["MIG-0-0", "MIG-0-1", "MIG-1-0"])
    grant = small.allocate("MIG-0-1")
    assert grant.envs == {"NVIDIA_VISIBLE_DEVICES": "MIG-0-1"}
    names = "nvidiactl", "nvidia0", "nvidia-caps/nvidia-cap75", "nvidia-caps/nvidia-cap76"
    assert [node.host_path for node in grant.devices] == [f"/dev/{name}" for name in names]

    nvml.xid(0, 95)
    small.lacks("MIG-0-0", "MIG-0-1")
    large.lacks("MIG-0-2")
    whole.lacks()

    agent.checks["gpu"]["mig_strategy"] = "single"
    sent = len(whole.lists)
    agent.reload()
    whole.lacks("MIG-0-0", "MIG-0-1")
    assert len(whole.lists) == sent + 1  # the well one was not out meanwhile
    assert list(whole.health) == ["MIG-0-0", "MIG-0-1", "MIG-1-0"]
    small.shows(lambda health: not health)


def test_a_driver_that_arrives_late_is_found_at_first_and_after_a_reboot(agent, nvml, kubelet, ids, machine):
    root, elsewhere = agent.folder / "driver", agent.folder / "elsewhere"
    agent.checks["gpu"]["every"] = "0.2s"
    for offered in ({}, dict.fromkeys(ids, "Unhealthy")):
        root.rename(elsewhere)
        agent.start()
        (plugin := kubelet.plugin()).shows(lambda _: True)
        assert plugin.health == offered
        elsewhere.rename(root)
        plugin.lacks()
        assert list(plugin.health) == ids
        agent.stop()
        kubelet.forget()
        machine.reboot()

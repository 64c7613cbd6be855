"""Finding the driver under the host's root, as the chart's pod must."""

import os
import shutil

import pytest
from checks.parts import mount
from gpu.standin import MISMATCH, NAME, StandIn

DEBIAN = f"/usr/lib/{os.uname().machine}-linux-gnu"


@pytest.fixture
def install(rig, library, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    return lambda folder, count=8: StandIn(rig.machine.path(folder), count, library=library)


def root(rig):
    return str("/" / rig.wait(rig.host.new_round().current_driver_root()).relative_to(rig.machine.root))


@pytest.mark.parametrize(
    ("top", "folder"),
    [
        ("/", DEBIAN),
        ("/", "/usr/lib64"),
        ("/run/nvidia/driver", DEBIAN),
        ("/home/kubernetes/bin/nvidia", "/lib64"),
        ("/var/lib/nvidia", "/lib64"),
        ("/usr/local/glibc/usr", "/lib"),
    ],
)
def test_it_is_found_with_no_setting(rig, install, top, folder):
    rig.machine.path("/run/nvidia/driver").mkdir(parents=True)  # the Operator makes it even for a driver on the host
    install(top + folder, 3)
    assert (rig.poll(), len(rig.gpus()), root(rig)) == ([], 3, top)


def test_a_driver_that_arrives_later_is_found_in_the_next_round(rig, install):
    rig.poll()
    rig.poll()
    assert root(rig) == "/"
    install("/run/nvidia/driver/usr/lib64", 3)
    assert (rig.poll(), len(rig.gpus()), root(rig)) == ([], 3, "/run/nvidia/driver")


def test_debians_alternatives_are_followed_inside_the_host(rig, install):
    install(f"{DEBIAN}/nvidia/current", 3)
    rig.machine.path("/etc/alternatives").mkdir(parents=True)
    rig.machine.path("/etc/alternatives/nvidia--ml").symlink_to(f"{DEBIAN}/nvidia/current/{NAME}")
    rig.machine.path(f"{DEBIAN}/{NAME}").symlink_to("/etc/alternatives/nvidia--ml")
    assert (rig.poll(), len(rig.gpus())) == ([], 3)


def test_an_unusual_folder_is_known_from_the_hosts_loader(rig, install):
    install("/usr/lib/nvidia/tesla", 3)
    rig.machine.write("/etc/ld.so.cache", f"glibc-ld.so.cache1.1\0/lib/libc.so.6\0/usr/lib/nvidia/tesla/{NAME}\0")
    assert (rig.poll(), len(rig.gpus())) == ([], 3)


def test_a_leftover_library_loses_to_that_of_the_loaded_module(rig, install):
    install("/var/lib/nvidia/lib64").driver(error=MISMATCH)
    current = install("/usr/lib64", 3).library
    current.symlink_to(shutil.move(current, current.with_name("libnvidia-ml.so.580.65.06")).name)
    rig.machine.write("/sys/module/nvidia/version", "580.65.06\n")
    assert (rig.poll(), len(rig.gpus()), root(rig)) == ([], 3, "/")


def test_a_configured_root_that_is_empty_hides_no_driver(rig, install):
    rig.host.driver_root = rig.machine.path("/run/nvidia/driver")
    assert root(rig) == "/run/nvidia/driver"
    install("/usr/lib64", 3)
    assert (rig.poll(), len(rig.gpus()), root(rig)) == ([], 3, "/")


@pytest.mark.parametrize("kind", ["nfs4", "autofs"])
def test_nothing_is_guessed_on_a_mount_that_could_hang(rig, install, kind):
    mount(rig.machine, "/net/home", kind)
    rig.machine.path("/home").symlink_to("/net/home")
    install("/net/home/kubernetes/bin/nvidia/lib64", 5)
    install("/usr/lib64", 3)
    assert (rig.poll(), len(rig.gpus())) == ([], 3)

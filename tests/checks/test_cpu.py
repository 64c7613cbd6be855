"""cpu and load."""

import os

from checks.parts import cpus
from machine import brief, make, run


def test_an_offline_thread_is_missed(machine):
    check = make("cpu", sockets=2, cores=4, threads=8)
    cpus(machine, 2, 4, 8)
    assert brief(machine.run(check)) == ["pass node"]
    machine.write("/sys/devices/system/cpu/cpu7/online", "0\n")
    [finding] = machine.run(check)
    assert (finding.code, finding.message) == ("cpu-count", "the node has 7 threads, expected 8")


def test_threads_that_should_be_off_fail(machine):
    cpus(machine, 1, 4, 8)
    assert brief(machine.run(make("cpu", threads=4))) == ["fail node cpu-count"]


def test_what_the_kernel_does_not_tell_is_unknown(machine):
    assert brief(machine.run(make("cpu", threads=1))) == ["unknown node"]
    cpus(machine, 1, 1, 1)
    machine.write("/sys/devices/system/cpu/cpu0/topology/physical_package_id", "-1\n")
    assert brief(machine.run(make("cpu", sockets=2))) == ["unknown node"]
    assert brief(machine.run(make("cpu", threads=1))) == ["pass node"]


def test_our_own_affinity_makes_no_difference():
    before, allowed = run(make("cpu", threads=100_000)), os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert run(make("cpu", threads=100_000)) == before
    finally:
        os.sched_setaffinity(0, allowed)
    assert brief(before) == ["fail node cpu-count"]


def test_load_is_judged_for_each_online_cpu(machine):
    check = make("load", max_per_cpu=2)
    assert check.severity == "warning"
    machine.write("/sys/devices/system/cpu/online", "0-2,5\n")
    for text, expected in [("99 8.00 1", "pass node"), ("1 8.01 1", "fail node load-high"), ("", "unknown node")]:
        machine.write("/proc/loadavg", text)
        assert brief(machine.run(check)) == [expected]

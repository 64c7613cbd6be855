"""memory, memory_available, swap and edac."""

import os

import pytest
from checks.parts import GIB, edac, memory
from machine import brief, make, run

from nodevet.errors import BadInput


def test_the_kernels_share_is_tolerated_but_a_lost_module_is_not(machine):
    check = make("memory", size="512GiB")
    memory(machine, total=503 * GIB)
    assert brief(machine.run(check)) == ["pass node"]
    memory(machine, total=472 * GIB)
    [finding] = machine.run(check)
    assert (finding.code, finding.message) == ("memory-size", "the node has 472 GiB of memory, expected 512 GiB")
    assert brief(machine.run(make("memory", size="512GiB", tolerance="64GiB"))) == ["pass node"]


def test_this_machines_memory():
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert brief(run(make("memory", size=size * 2))) == ["fail node memory-size"]
    assert brief(run(make("memory", size="64MiB"))) == ["pass node"]


def test_little_available_memory_is_a_warning_by_default(machine):
    check = make("memory_available", min="10%")
    assert check.severity == "warning"
    for available, expected in [(7 * GIB, "pass node"), (6 * GIB, "fail node memory-low"), (None, "unknown node")]:
        memory(machine, available=available)
        assert brief(machine.run(check)) == [expected]


@pytest.mark.parametrize(
    ("options", "swap", "expected"),
    [
        ({"size": "none"}, 0, "pass node"),
        ({"size": 0}, GIB, "fail node swap-size"),
        ({"size": "8GiB"}, 8 * GIB - 4096, "pass node"),
        ({"size": "8GiB"}, 0, "fail node swap-size"),
        ({"min_free": "50%"}, 8 * GIB, "warn node swap-low"),
        ({"min_free": "50%"}, 0, "pass node"),
    ],
)
def test_swap(machine, options, swap, expected):
    memory(machine, swap=swap, swap_free=swap / 4)
    assert brief(machine.run(make("swap", **options))) == [expected]


def test_swap_of_the_wrong_size_can_be_low_too(machine):
    memory(machine, swap=GIB, swap_free=0)
    assert [each.code for each in machine.run(make("swap", size="8GiB", min_free="50%"))] == ["swap-size", "swap-low"]
    memory(machine, swap=0, swap_free=0)
    assert [each.code for each in machine.run(make("swap", size="8GiB", min_free="1GiB"))] == ["swap-size"]


def test_swap_must_expect_something():
    with pytest.raises(BadInput, match="size: this key or min_free is required"):
        make("swap")


def test_an_uncorrected_error_fails_for_the_window(machine):
    check = make("edac", window="1h")
    edac(machine, "mc0", uncorrected=3)
    edac(machine, "mc1")
    assert brief(machine.run(check)) == ["pass memory:mc0", "pass memory:mc1"]
    edac(machine, "mc1", uncorrected=1)
    for seconds, expected in [(30, "fail"), (3000, "fail"), (601, "pass")]:
        machine.time += seconds
        assert [finding.outcome for finding in machine.run(check)] == ["pass", expected]


def test_corrected_errors_warn_over_the_limit(machine):
    check = make("edac", max_corrected=10)
    for count, expected in [(500, "pass"), (510, "pass"), (511, "warn"), ("", "unknown")]:
        edac(machine, corrected=count)
        machine.time += 30
        assert [finding.outcome for finding in machine.run(check)] == [expected]


def test_an_uncorrected_error_does_not_hide_the_corrected_ones(machine):
    check = make("edac", max_corrected=10)
    for count in (0, 11):
        edac(machine, corrected=count, uncorrected=count)
        machine.time += 30
        codes = [finding.code for finding in machine.run(check)]
    assert codes == ["memory-uncorrected", "memory-corrected"]


def test_no_edac_is_skipped(machine):
    assert brief(machine.run(make("edac"))) == ["skip node"]

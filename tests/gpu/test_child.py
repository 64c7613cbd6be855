"""The NVML child: when it runs, and what its hanging or dying does."""

import asyncio
import os
import shutil
import signal

import pytest
from gpu.standin import MISMATCH, NOT_LOADED, RECOVERY_ACTION, UNKNOWN

from nodevet.host.nvml import library as where
from nodevet.host.nvml import session
from nodevet.runtime.children import Child

THIRD = "gpu:0000:5d:00"


@pytest.fixture
def started(monkeypatch):
    """Each NVML child."""
    children = []
    monkeypatch.setattr(session, "Child", lambda *a, **k: children.append(Child(*a, **k)) or children[-1])
    return children


@pytest.fixture
def hasty(rig, nvml):
    """Attached, and with a short deadline from now on."""
    assert rig.poll() == []
    rig.check.timeout = type(rig.check.timeout)(3)
    return rig


def test_with_no_library_no_child_stays_or_starts_again_until_one_arrives(rig, nvml, started, monkeypatch):
    monkeypatch.setattr(where, "candidates", lambda host: [str(nvml.library)])  # not this machine's own
    hidden = nvml.library.rename(nvml.folder / "later")
    for _ in range(5):
        assert rig.poll() == []
    assert [finding.outcome for finding in rig.findings] == ["skip"]
    assert [child.status.done() for child in started] == [True]
    hidden.rename(nvml.library)
    rig.poll()
    assert len(rig.gpus()) == 8


def test_a_driver_that_is_not_loaded_is_asked_ever_less_often_and_found_in_the_end(rig, nvml, started):
    nvml.driver(error=NOT_LOADED)
    for _ in range(32):
        assert rig.poll() == []
    assert len(started) == 6
    nvml.driver(error=None)
    rig.poll(after=600)
    assert len(rig.gpus()) == 8


def test_the_library_under_the_driver_root_comes_first(rig, nvml, tmp_path):
    rig.host.driver_root = tmp_path / "driver"
    shutil.copytree(nvml.folder, rig.host.driver_root / "usr/lib64")
    nvml.driver(error=MISMATCH)
    assert rig.poll() == []
    assert len(rig.gpus()) == 8


def test_libraries_upgraded_under_an_attached_child_are_a_mismatch(rig, nvml):
    rig.poll()
    nvml.driver(error=MISMATCH, fails="Init")
    assert rig.poll() == []
    os.replace(shutil.copy(nvml.library, nvml.folder / "new"), nvml.library)
    assert rig.poll()[0] == "fail node driver-mismatch"
    assert len(rig.gpus("unknown")) == 8
    nvml.driver(error=None)
    assert rig.poll() == []


def test_a_library_that_will_not_start_is_unknown(rig, nvml):
    nvml.driver(error=UNKNOWN)
    assert rig.poll() == ["unknown node"]


def test_a_gpu_that_hangs_is_named_and_the_other_seven_are_well(hasty, nvml):
    nvml.set(3, hang="FieldValues")
    assert hasty.poll() == [f"fail {THIRD} gpu-hung"]
    assert len(hasty.gpus()) == 7
    nvml.set(3, hang=None)
    assert hasty.poll() == []


def test_a_hang_that_holds_the_drivers_lock_is_asked_last_next_time(hasty, nvml):
    nvml.driver(one_lock=1)
    nvml.set(3, hang="FieldValues")
    assert hasty.poll() == [f"fail {THIRD} gpu-hung", *(f"unknown {nvml.subject(n)}" for n in range(4, 8))]
    assert hasty.poll() == [f"fail {THIRD} gpu-hung"]


def test_a_driver_that_hangs_fails_the_node_and_events_are_still_told(hasty, nvml):
    nvml.xid(3, 79)
    hasty.news()
    nvml.driver(hang="all")
    first, *_, last = hasty.poll()
    assert (first, last) == ("fail node driver-hung", f"fail {THIRD} xid-79")


def test_a_slow_attachment_goes_on_into_the_second_try(rig, nvml):
    nvml.driver(attach_ms=3100)
    rig.restart(timeout=3)
    assert rig.poll() == ["fail node driver-hung"]
    assert rig.poll() == []
    assert nvml.attachments == 1


def test_no_second_child_starts_while_one_is_stuck_even_after_a_reload(hasty, nvml, monkeypatch):
    stuck = hasty.check._state.session._child
    os.kill(stuck.pid, signal.SIGSTOP)
    monkeypatch.setattr(stuck, "_signal_group", lambda number: True)  # as in D state, neither way of killing it works
    lifeline = os.dup(stuck._lifeline)
    try:
        assert hasty.poll()[0] == hasty.poll()[0] == "fail node driver-hung"
        hasty.restart(timeout=5)
        assert hasty.poll()[0] == "fail node driver-hung"
        assert f"process {stuck.pid} is still stuck" in hasty.findings[0].message
        assert nvml.attachments == 1
    finally:
        os.close(lifeline)
    assert hasty.poll() == []


def test_a_crash_is_unknown(rig, nvml):
    nvml.set(3, crash="MigMode")
    assert {line.split()[0] for line in rig.poll()} == {"unknown"}
    rig.poll()
    assert rig.gpus("unknown") == [THIRD]
    nvml.set(3, crash=None)
    assert rig.poll() == []


def test_a_watch_outlives_the_child_and_each_xid_is_told_once(rig, nvml):
    async def begin():
        return asyncio.create_task(rig.check.watch(rig.host))

    watch = rig.wait(begin())
    rig.poll()
    rig.wait(rig.check.release())
    assert not nvml.attached
    rig.poll()
    assert not watch.done()
    nvml.xid(3, 79)
    rig.wait(asyncio.wait_for(watch, 20))
    assert rig.poll() == [f"fail {THIRD} xid-79"]
    assert rig.poll() == []


def test_the_event_for_a_recovery_action_only_brings_the_poll_forward(rig, nvml):
    rig.poll()
    nvml.event(3, RECOVERY_ACTION, 79)
    rig.news()
    assert rig.poll() == []


def test_while_a_reset_is_wanted_each_poll_lets_go(rig, nvml):
    rig.poll()
    assert nvml.attached
    rig.host.reset_wanted = True
    for _ in range(2):
        assert (rig.poll(), len(rig.gpus()), nvml.attached) == ([], 8, False)

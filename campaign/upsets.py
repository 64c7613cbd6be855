"""Trouble for nodevet itself. Each is a context, in which a fault is injected or is already open."""

import contextlib
import os
import signal
import time

from campaign.site import start, wait


@contextlib.contextmanager
def kill_agent(rig, dice):
    rig.node.stop(signal.SIGKILL)
    yield
    time.sleep(dice.uniform(0, 3))  # the hooks and the guard are on their own
    start(rig.node, settled=False)


@contextlib.contextmanager
def kill_children(rig, dice):
    for child in rig.node.children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    yield


@contextlib.contextmanager
def kill_hub(rig, dice):
    with rig.site.hub_lock:
        rig.site.hub.stop(signal.SIGKILL)
        for each in rig.site.rigs:
            each.note("no-hub")
        yield
        time.sleep(dice.uniform(0, 2))
        for each in rig.site.rigs:
            each.note("hub-again")
        start(rig.site.hub)


@contextlib.contextmanager
def cut_off_hub(rig, dice):
    rig.relay.cut = True
    rig.note("no-hub")
    yield
    time.sleep(dice.uniform(2, 7))  # either side of the hub's `silent_after`
    rig.note("hub-again")
    rig.relay.cut = False


@contextlib.contextmanager
def clock_jump(rig, dice):
    rig.move_clock(step := dice.choice([-1, 1]) * dice.choice([90, 3600, 86400, 400 * 86400]))
    yield
    if dice.random() < 0.5:  # NTP puts it right
        time.sleep(dice.uniform(0.5, 1.5))
        rig.move_clock(-step)


@contextlib.contextmanager
def full_disk(rig, dice):
    filler = rig.node.state_dir / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(65536))
    # SQLite needs no new block while it has free pages, so give it more to store than those hold.
    bulk = {"outcome": "warn", "code": "bulk", "message": "bulk", "evidence": "x" * 4000}
    rig.noise.finds(*(bulk | {"subject": f"service:s{n}"} for n in range(14)))
    for _ in range(2):  # its `fail_after`
        rig.node.client.run(["noise"])
    rig.note("disk-full", refused="store-unwritable" in (rig.codes() or ()))
    yield
    time.sleep(dice.uniform(1, 2))
    rig.noise.mend()
    rig.node.client.run(["noise"])
    filler.unlink()
    wait(lambda: "store-unwritable" not in (rig.codes() or ()), "the store to catch up")


@contextlib.contextmanager
def operator_drain(rig, dice):
    """It outlasts the fault, so the agent would like to resume the node."""
    rig.node.update("state=drain", "reason=an operator's own")
    rig.note("operator-drained")
    yield
    rig.has_looked()
    rig.note("operator-resumes")
    rig.site.cluster.attempt("scontrol", "update", f"nodename={rig.name}", "state=undrain")


@contextlib.contextmanager
def operator_reboot(rig, dice):
    """Of a node that is drained for a fault, which the reboot doesn't mend."""
    rig.site.cluster.run("scontrol", "reboot", rig.name)
    rig.reboot()
    yield


BEFORE = [kill_agent, kill_hub, cut_off_hub, clock_jump, full_disk, operator_drain]  # may come before the fault
ALL = [*BEFORE, kill_children, operator_reboot]

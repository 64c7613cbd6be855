"""Trouble for nodevet itself. Each is a context, in which the faults are injected or are already open."""

import contextlib
import os
import signal
import time

from campaign.waiting import start, wait


@contextlib.contextmanager
def kill_agent(rig, dice, outage):
    rig.node.stop(signal.SIGKILL)
    yield
    time.sleep(dice.uniform(0, 3))  # the hooks and the guard are on their own
    start(rig.node, settled=False)


@contextlib.contextmanager
def kill_children(rig, dice, outage):
    for child in rig.node.children():
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    yield


@contextlib.contextmanager
def kill_hub(rig, dice, outage):
    with rig.site.hub_lock:
        rig.site.hub.stop(signal.SIGKILL)
        rig.site.note_all("no-hub")
        yield
        time.sleep(dice.uniform(0, 2))
        rig.site.note_all("hub-again")
        start(rig.site.hub)


@contextlib.contextmanager
def stop_database(rig, dice, outage):
    """PostgreSQL. A hub that can't write gives no permits."""
    with rig.site.hub_lock:
        rig.site.postgres.stop()
        rig.site.note_all("no-database")
        yield
        time.sleep(dice.uniform(0, 3))
        rig.site.note_all("database-again")
        rig.site.start_postgres()


@contextlib.contextmanager
def cut_off_hub(rig, dice, outage):
    rig.relay.cut = True
    rig.note("no-hub")
    yield
    time.sleep(dice.uniform(2, 7))  # either side of the hub's `silent_after`
    rig.note("hub-again")
    rig.relay.cut = False


@contextlib.contextmanager
def clock_jump(rig, dice, outage):
    rig.move_clock(step := dice.choice([-1, 1]) * dice.choice([90, 3600, 86400, 400 * 86400]))
    yield
    if dice.random() < 0.5:  # NTP puts it right
        time.sleep(dice.uniform(0.5, 1.5))
        rig.move_clock(-step)


@contextlib.contextmanager
def full_disk(rig, dice, outage):
    filler = rig.node.state_dir / "filler"
    with contextlib.suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(65536))
    # SQLite needs no new block while it has free pages, so give it more to store than those hold.
    bulk = {"outcome": "warn", "code": "bulk", "message": "bulk", "evidence": "x" * 4000}
    rig.noise.finds(*(bulk | {"subject": f"service:s{n}"} for n in range(14)))
    for _ in range(2):  # its `fail_after`
        rig.run_check("noise")
    rig.note("disk-full", refused="store-unwritable" in (rig.codes() or ()))
    yield
    time.sleep(dice.uniform(1, 2))
    rig.noise.mend()
    rig.run_check("noise")
    filler.unlink()
    wait(lambda: "store-unwritable" not in (rig.codes() or ()), "the store to catch up")


@contextlib.contextmanager
def kill_on_full_disk(rig, dice, outage):
    """The next agent starts on the full disk too."""
    with full_disk(rig, dice, outage):
        yield
        outage.await_drain()
        outage.fade()
        rig.restart(signal.SIGKILL)


@contextlib.contextmanager
def operator_drain(rig, dice, outage):
    """It outlasts the faults, so the agent would like to resume the node."""
    rig.node.update("state=drain", "reason=an operator's own")
    rig.note("operator-drained")
    yield
    rig.has_looked()
    rig.note("operator-resumes")
    rig.site.cluster.attempt("scontrol", "update", f"nodename={rig.name}", "state=undrain")


@contextlib.contextmanager
def operator_reboot(rig, dice, outage):
    """Of a node that is drained for a fault, which the reboot doesn't mend."""
    rig.site.cluster.run("scontrol", "reboot", rig.name)
    rig.reboot()
    yield


ALL = [kill_agent, kill_children, kill_hub, stop_database, cut_off_hub, clock_jump, full_disk, kill_on_full_disk]
ALL += [operator_drain, operator_reboot]

"""Real faults. Each is a generator: it breaks the node, yields what must follow, and then supplies the evidence.

It calls `mended` just before that evidence exists. The node must stay out until then.
"""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from campaign import storms
from campaign.rig import GPUS
from campaign.waiting import wait

DAMAGE = "EXT4-fs error (device sdb1): ext4_lookup:1855: inode #{}: comm python: deleted inode referenced: 12"


class Expected(NamedTuple):
    code: str
    reason: str  # a pattern for the drain's reason
    fade: Callable[[], object] = lambda: None  # once the agent has seen the fault, this hides it from the checks


def _finding(serial):
    return {"outcome": "fail", "code": f"fault-{serial}", "message": f"fault {serial}."}


def script_finding(rig, dice, serial, mended, before=()):
    rig.node.probe.finds(*before, _finding(serial))
    yield Expected(f"fault-{serial}", f"probe\\S*: fault {serial}\\.")
    mended()
    rig.node.probe.mend()


def script_status(rig, dice, serial, mended):
    rig.node.probe.fail(f"fault {serial}.")
    yield Expected("script-failed", f"probe\\S*: fault {serial}\\.")
    mended()
    rig.node.probe.mend()


def script_hang(rig, dice, serial, mended):
    rig.node.probe.does("sleep 600")
    yield Expected("script-timeout", "probe\\S*: .*8s")
    mended()
    rig.node.probe.mend()


def flapping(rig, dice, serial, mended):
    for _ in range(dice.randint(2, 4)):
        rig.node.probe.finds(_finding(serial))
        time.sleep(dice.uniform(0, 0.5))
        rig.run_check("probe")
        rig.node.probe.mend()
        time.sleep(dice.uniform(0, 0.5))
        rig.run_check("probe")
    # A clear that is already on its way would rightly resume the node, so let it pass before the fault stays.
    wait(lambda: f"fault-{serial}" not in {fault.code for fault in rig.run_check("probe").faults}, "a calm")
    rig.has_looked()  # or the last flap's drain may be on its way
    rig.await_service()
    yield from script_finding(rig, dice, serial, mended)


def fault_in_script_storm(rig, dice, serial, mended):
    yield from script_finding(rig, dice, serial, mended, before=storms.WARNINGS)


def mount_missing(rig, dice, serial, mended):
    rig.list_scratch("")
    yield Expected("mount-missing", "scratch\\S*: /scratch is not mounted")
    mended()
    rig.list_scratch("rw")


def mount_read_only(rig, dice, serial, mended):
    rig.list_scratch("ro")
    yield Expected("mount-options", "scratch\\S*: .*read-only")
    mended()
    rig.list_scratch("rw")


def mount_hang(rig, dice, serial, mended):
    rig.file_server.send_signal(signal.SIGSTOP)
    yield Expected("mount-hung", "scratch\\S*: /scratch hangs")
    mended()
    rig.file_server.send_signal(signal.SIGCONT)


def disk_damage(rig, dice, serial, mended, before=()):
    """One line in the log, which no later check finds again."""
    rig.kernel_says(*before, DAMAGE.format(serial))
    yield Expected("fs-corrupt", "kernel\\S*: .*sdb1 has errors")
    mended()
    rig.node.client.clear("fs-corrupt")


def fault_in_log_storm(rig, dice, serial, mended):
    yield from disk_damage(rig, dice, serial, mended, before=storms.LINES)


def operator_report(rig, dice, serial, mended):
    """Only the agent's store knows of it."""
    rig.node.client.report(f"fault {serial}.", code=f"fault-{serial}")
    yield Expected(f"fault-{serial}", f"operator: fault {serial}\\.")
    mended()
    rig.node.client.clear(f"fault-{serial}")


def gpu_link_down(rig, dice, serial, mended):
    rig.nvml.set(gpu := dice.randrange(GPUS), links=(0,) + (1,) * 17)
    yield Expected("nvlink-down", "gpu\\S*: .*NVLink")
    mended()
    rig.nvml.set(gpu, links=(1,) * 18)


def gpu_worn(rig, dice, serial, mended):
    """It stops complaining, which proves nothing."""
    rig.nvml.set(gpu := dice.randrange(GPUS), remap_failed=1)
    expected = Expected("remap-failed", "gpu\\S*: .*remap", fade=lambda: rig.nvml.set(gpu, remap_failed=0))
    yield expected
    expected.fade()
    for _ in range(3):
        rig.run_check("gpu")
        time.sleep(0.5)
    rig.has_looked()
    mended()
    rig.nvml.swap(gpu)


def gpu_needs_reset(rig, dice, serial, mended):
    (resetting := rig.folder / "resetting").unlink(missing_ok=True)
    (slow := rig.folder / "slow-reset").touch()
    rig.xid(dice.randrange(GPUS), 95, "pid=1, name=a, Uncontained: FBHUB. RST: Yes, D-RST: No")
    yield Expected("xid-95", "(gpu|kernel)\\S*: .*Xid 95")
    wait(resetting.exists, "a reset")
    time.sleep(dice.uniform(0.5, 2))
    mended()
    slow.unlink()


def gpu_off_the_bus(rig, dice, serial, mended):
    rig.xid(dice.randrange(GPUS), 79, "GPU has fallen off the bus.")
    yield Expected("xid-79", "(gpu|kernel)\\S*: .*off the bus")
    rig.reboot(mended)


# The checks that see each. Faults that are open together have none in common.
CHECKS = {
    **dict.fromkeys((script_finding, script_status, script_hang, flapping, fault_in_script_storm), ("probe",)),
    **dict.fromkeys((mount_missing, mount_read_only, mount_hang), ("scratch",)),
    **dict.fromkeys((disk_damage, fault_in_log_storm), ("kernel",)),
    **dict.fromkeys((gpu_link_down, gpu_worn), ("gpu",)),
    **dict.fromkeys((gpu_needs_reset, gpu_off_the_bus), ("gpu", "kernel")),
    operator_report: ("operator",),
}
ALL = list(CHECKS)
REPAIRED = {gpu_needs_reset, gpu_off_the_bus}  # by the agent, with a permit
BY_OPERATOR = {disk_damage, fault_in_log_storm, operator_report}
POLLED = set(ALL) - REPAIRED - BY_OPERATOR - {gpu_worn}  # each run of the check finds it again
SLOW = {script_hang, mount_hang}
STORMY = {fault_in_script_storm, fault_in_log_storm}

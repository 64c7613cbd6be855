"""Real faults. Each is a generator: it breaks the node, yields what must follow, and then supplies the evidence.

It calls `mended` just before that evidence exists. The node must stay out until then.
"""

import signal
import time
from typing import NamedTuple

from campaign.site import GPUS, wait


class Expected(NamedTuple):
    code: str
    reason: str  # a pattern for the drain's reason


def _finding(serial):
    return {"outcome": "fail", "code": f"fault-{serial}", "message": f"fault {serial}."}


def script_finding(rig, dice, serial, mended):
    rig.node.probe.finds(_finding(serial))
    yield Expected(f"fault-{serial}", f"probe: fault {serial}\\.")
    mended()
    rig.node.probe.mend()


def script_status(rig, dice, serial, mended):
    rig.node.probe.fail(f"fault {serial}.")
    yield Expected("script-failed", f"probe: fault {serial}\\.")
    mended()
    rig.node.probe.mend()


def script_hang(rig, dice, serial, mended):
    rig.node.probe.does("sleep 600")
    yield Expected("script-timeout", "probe: .*8s")
    mended()
    rig.node.probe.mend()


def flapping(rig, dice, serial, mended):
    for _ in range(dice.randint(3, 6)):
        rig.node.probe.finds(_finding(serial))
        time.sleep(dice.uniform(0.1, 0.8))
        rig.node.probe.mend()
        time.sleep(dice.uniform(0.1, 0.8))
    # A clear that is already on its way would rightly resume the node, so let it pass before the fault stays.
    wait(lambda: f"fault-{serial}" not in {f.code for f in rig.node.client.run(["probe"]).faults}, "a calm")
    rig.has_looked()  # or the last flap's drain may be on its way
    wait(lambda: not rig.is_out(), "a calm in Slurm")
    yield from script_finding(rig, dice, serial, mended)


def mount_missing(rig, dice, serial, mended):
    rig.list_scratch("")
    yield Expected("mount-missing", "scratch: /scratch is not mounted")
    mended()
    rig.list_scratch("rw")


def mount_read_only(rig, dice, serial, mended):
    rig.list_scratch("ro")
    yield Expected("mount-options", "scratch: .*read-only")
    mended()
    rig.list_scratch("rw")


def mount_hang(rig, dice, serial, mended):
    rig.file_server.send_signal(signal.SIGSTOP)
    yield Expected("mount-hung", "scratch: /scratch hangs")
    mended()
    rig.file_server.send_signal(signal.SIGCONT)


def gpu_link_down(rig, dice, serial, mended):
    rig.nvml.set(gpu := dice.randrange(GPUS), links=(0,) + (1,) * 17)
    yield Expected("nvlink-down", "gpu: .*NVLink")
    mended()
    rig.nvml.set(gpu, links=(1,) * 18)


def gpu_worn(rig, dice, serial, mended):
    rig.nvml.set(gpu := dice.randrange(GPUS), remap_failed=1)
    yield Expected("remap-failed", "gpu: .*remap")
    rig.nvml.set(gpu, remap_failed=0)  # it stops complaining, which proves nothing
    for _ in range(3):
        rig.node.client.run(["gpu"])
        time.sleep(0.5)
    rig.has_looked()
    mended()
    rig.nvml.swap(gpu)


def gpu_needs_reset(rig, dice, serial, mended):
    rig.xid(dice.randrange(GPUS), 95, "pid=1, name=a, Uncontained: FBHUB. RST: Yes, D-RST: No")
    yield Expected("xid-95", "(gpu|kernel): .*Xid 95")
    wait((resetting := rig.folder / "resetting").exists, "a reset")
    time.sleep(dice.uniform(0.5, 2))
    mended()
    resetting.unlink()


def gpu_off_the_bus(rig, dice, serial, mended):
    rig.xid(dice.randrange(GPUS), 79, "GPU has fallen off the bus.")
    yield Expected("xid-79", "(gpu|kernel): .*off the bus")
    rig.reboot(mended)


REPAIRED = [gpu_needs_reset, gpu_off_the_bus]  # by the agent, with a permit
SLOW = [script_hang, mount_hang]
QUICK = [script_finding, script_status, flapping, mount_missing, mount_read_only, gpu_link_down, gpu_worn]

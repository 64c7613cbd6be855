"""Builds and steers the stand-in for libnvidia-ml.so.1. It needs only a C compiler and the standard library.

nvml = StandIn(folder)          # eight healthy H100s; give a process `nvml.env`
nvml.set(3, remap_failed=1)     # the keys are those of `H100`, and `None` makes one unsupported
nvml.set(3, error=LOST)         # with `fails="GetUUID"`, only in the functions whose name has that
nvml.set(3, hang="all")         # or `crash`; again all, or part of a function's name
nvml.driver(error=MISMATCH)
nvml.xid(3, 79)
"""

import fcntl
import fnmatch
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

NAME = "libnvidia-ml.so.1"
COMPILER = shutil.which(os.environ.get("CC", "cc"))
NO_PERMISSION, NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = 4, 9, 15, 16, 18, 999
XID, RECOVERY_ACTION = 0x8, 0x8000
BUSES = (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB, *range(0xE0, 0xE8))

GEFORCE = {
    "name": "NVIDIA GeForce RTX 4090",
    "vbios": "95.02.18.80.5F",
    "memory": 24564 << 20,
    "capability": (8, 9),
    "clock_reasons": 0x1,
    "width": 16,
    "max_width": 16,
    "event_types": XID,
}
H100 = {
    **GEFORCE,
    "name": "NVIDIA H100 80GB HBM3",
    "vbios": "96.00.99.00.01",
    "memory": 81559 << 20,
    "capability": (9, 0),
    **dict.fromkeys(("action", "corrected", "uncorrected", "remap_pending", "remap_failed", "sram_exceeded"), 0),
    **dict.fromkeys(("repair_pending", "mig", "processes", "fabric_status", "clique", "compute_mode"), 0),
    **dict.fromkeys(("generation", "max_generation"), 5),
    **dict.fromkeys(("clock", "default_clock"), 1980),
    **dict.fromkeys(("power_limit", "default_power_limit"), 700_000),
    "pstate": 0,
    "temperature": 62,  # these four are what it shows under load
    "sm_clock": 1755,
    "utilization": 99,
    "power": 640_000,
    "links": (1,) * 18,
    "peers": tuple(5 + link % 4 for link in range(18)),  # four switches
    **dict.fromkeys(("replays", "recoveries", "crc"), (0,) * 18),
    "fabric_state": 3,
    "fabric_mask": 0x1AA,
    "fabric_summary": 1,
    "cluster": bytes(16),
    "event_types": 0xC01F,
}


def build(folder, without=()):
    """`without` are patterns of functions to leave out, as an older driver does."""
    library, script = Path(folder) / NAME, Path(folder) / "exports"
    source = Path(__file__).with_suffix(".c")
    functions = set(re.findall(r"\bnvml[A-Z]\w+", source.read_text()))
    kept = [name for name in functions if not any(fnmatch.fnmatchcase(name, pattern) for pattern in without)]
    script.write_text(f"{{ global: {'; '.join(kept)}; local: *; }};")
    options = ["-shared", "-fPIC", "-O1", "-w", "-pthread", f"-Wl,-soname,{NAME},--version-script,{script}"]
    subprocess.run([COMPILER, *options, "-o", library, source, "-ldl"], check=True)
    return library


class StandIn:
    def __init__(self, folder, count=8, model=H100, library=None):
        """`library` is one that `build` made earlier."""
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.library = Path(shutil.copy(library, self.folder)) if library else build(self.folder)
        self.env = {"LD_LIBRARY_PATH": str(self.folder)}
        self._driver = {"driver": "580.65.06", "cuda": 13000, "fabric_version": 3}
        self.gpus = [self.new_gpu(slot, model) for slot in range(count)]
        for name in ("events", "attached"):
            (self.folder / name).touch()
        self.write()

    @staticmethod
    def new_gpu(slot, model=H100):
        own = uuid.uuid4()
        label = {"serial": f"165{own.int % 10**10:010}", "module": slot + 1} if model is H100 else {}
        return {**model, "address": f"0000:{BUSES[slot]:02x}:00", "uuid": f"GPU-{own}", "minor": slot, **label}

    def write(self):
        """Call it after changing `gpus` itself."""
        values = {**self._driver, "count": len(self.gpus)}
        for index, gpu in enumerate(self.gpus):
            values |= {f"{index}.{key}": value for key, value in gpu.items() if key != "slices"}
            for n, part in enumerate(gpu.get("slices", ())):
                values |= {f"{index}/{n}.{key}": value for key, value in part.items()}
        lines = [
            f"{key} {' '.join(map(str, value)) if isinstance(value, tuple | list | bytes) else value}\n"
            for key, value in values.items()
            if value is not None
        ]
        (draft := self.folder / "steering.new").write_text("".join(lines))
        draft.replace(self.folder / "steering")

    def driver(self, **values):
        """Also `attach_ms`, and `one_lock`, with which a call that hangs holds up all others."""
        self._driver |= values
        self.write()

    def set(self, index, **values):
        self.gpus[index] |= values
        self.write()

    def set_all(self, **values):
        self.gpus = [gpu | values for gpu in self.gpus]
        self.write()

    def swap(self, index):
        """Puts a new GPU into the slot."""
        self.gpus[index] = self.new_gpu(index)
        self.write()

    def event(self, index, kind, data=0):
        with (self.folder / "events").open("a") as events:
            events.write(f"{index} {kind} {data}\n")

    def xid(self, index, number):
        self.event(index, XID, number)

    def subject(self, index):
        return f"gpu:{self.gpus[index]['address']}"

    @property
    def attached(self):
        """Whether any client is, which would block a reset."""
        with (self.folder / "attached").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    @property
    def attachments(self):
        """How many clients there have been."""
        return (self.folder / "attached").stat().st_size

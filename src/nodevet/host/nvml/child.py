"""The NVML child. It runs by path, with no site packages, to stay small.

Its arguments are the folder that holds `pynvml`, then the libraries to try. Each marshalled request on standard input
asks for a poll. A message back is four bytes of length, then a marshalled `(kind, body)`. Calls into the library are
made in threads, so that a GPU that hangs holds up no other.
"""

import ctypes
import marshal
import os
import struct
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

nv: Any = None  # pynvml, once there is a library for it

WAIT_MS = 5000
LINKS = 18  # to ask about at least, as not every driver counts them
LACKING = {2, 3, 4, 6, 13, 25, 26}  # the codes for a feature, link or permission that isn't there
TIMEOUT, NO_LIBRARY, LOST = 10, 12, 15
XID = 0x8
EVENTS = XID | 0x2 | 0x800 | 0x2000 | 0x4000 | 0x8000  # the rest only bring the next poll forward
OLDER_NAMES = {  # which take the same arguments, or fewer, and fill in the part that we read
    "nvmlInitWithFlags": ("nvmlInit_v2",),
    "nvmlSystemGetCudaDriverVersion": ("nvmlSystemGetCudaDriverVersion_v2",),
    "nvmlDeviceGetPciInfo_v3": ("nvmlDeviceGetPciInfo_v2",),
    "nvmlDeviceGetComputeRunningProcesses_v3": (
        "nvmlDeviceGetComputeRunningProcesses_v2",
        "nvmlDeviceGetComputeRunningProcesses",
    ),
    "nvmlEventSetWait_v2": ("nvmlEventSetWait",),
}
UNION = {1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "siVal", 6: "usVal"}
FIELDS = {
    "action": 230,
    "corrected": 3,
    "uncorrected": 4,
    "remap_pending": 144,
    "remap_failed": 145,
    "retired_single": 29,
    "retired_double": 30,
    "retire_pending": 31,
    "link_count": 91,
    "cpu_links": 170,
}
LINK_STATE = 165
LINK_FIELDS = {"replays": 161, "recoveries": 162, "CRC errors": 163, "failed recoveries": 214, "symbol errors": 221}
LINK_COUNTERS = {"replays": 0, "recoveries": 1, "CRC errors": 2, "data CRC errors": 3}

_pipe = -1
_sending = threading.Lock()


def send(kind: str, body: Any = None) -> None:
    message = marshal.dumps((kind, body))
    with _sending, open(_pipe, "wb", closefd=False) as pipe:
        pipe.write(len(message).to_bytes(4) + message)


def spawn(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    def run() -> None:
        try:
            function(*arguments)
        except BaseException as error:
            try:
                send("crash", repr(error))
            finally:
                os._exit(1)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


class GpuReader:
    """Reads one GPU for one poll. Each question is guarded by itself, and gives None if it has no answer."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.errors: dict[str, int] = {}
        self.up: list[int] = []  # its NVLinks, once `links` has asked

    def ask(self, what: str, *arguments: Any) -> Any:
        if LOST in self.errors.values():  # each further call may wait out a timeout
            return None
        try:
            return getattr(nv, f"nvmlDeviceGet{what}")(self.handle, *arguments)
        except nv.NVMLError as error:
            if error.value not in LACKING:
                self.errors[what] = error.value
        except (AttributeError, UnicodeError):  # an older binding; a blank InfoROM
            pass
        return None

    def fill(self, what: str, result: Any) -> Any:
        return None if self.ask(what, ctypes.byref(result)) is None else result

    def fields(self, wanted: Sequence[int | tuple[int, int]]) -> list[int | None]:
        numbers: list[int | None] = [None] * len(wanted)
        for at, field in enumerate((wanted and self.ask("FieldValues", wanted)) or ()):
            # A field that the driver lacks reads as zero, in a call that succeeds.
            if not (code := field.nvmlReturn) and (member := UNION.get(field.valueType)):
                numbers[at] = getattr(field.value, member)
            elif code and code not in LACKING:
                self.errors[f"field {field.fieldId}"] = code
        return numbers

    def identity(self) -> dict[str, Any]:
        memory, module = self.ask("MemoryInfo") or self.ask("MemoryInfo", nv.nvmlMemory_v2), self.ask("ModuleId")
        found = {
            "product": self.ask("Name"),
            "serial": self.ask("Serial"),
            "vbios": self.ask("VbiosVersion"),
            "slot": None if module is None else f"module {module}",
            "memory": memory and memory.total,
            "capability": self.ask("CudaComputeCapability"),
        }
        return {name: value for name, value in found.items() if value}

    def health(self) -> dict[str, Any]:
        found: dict[str, Any] = dict(zip(FIELDS, self.fields([*FIELDS.values()]), strict=True))
        rows, repairs = self.ask("RemappedRows") or (None,) * 4, self.ask("RepairStatus")
        sram = self.fill("SramEccErrorStatus", nv.c_nvmlEccSramErrorStatus_v1_t())
        reasons, mig = self.ask("CurrentClocksEventReasons"), self.ask("MigMode")
        called = {
            "corrected": self.ask("TotalEccErrors", 0, 0),
            "uncorrected": self.ask("TotalEccErrors", 1, 0),
            "remap_pending": rows[2],
            "remap_failed": rows[3],
            "repair_pending": repairs and max(repairs),
            "retired": self.retired(found["retired_single"], found["retired_double"]),
            "retire_pending": self.ask("RetiredPagesPendingStatus"),
            "sram_exceeded": sram and sram.bThresholdExceeded,
            "clock_reasons": self.ask("CurrentClocksThrottleReasons") if reasons is None else reasons,
            "width": self.ask("CurrPcieLinkWidth"),
            "max_width": self.ask("MaxPcieLinkWidth"),
            "fabric": self.fabric(),
            "mig": mig and bool(mig[0]),
            "slices": self.slices() if mig and mig[0] else None,
            "pids": [process.pid for process in self.ask("ComputeRunningProcesses_v3") or ()],
            **self.links(min(max(found["link_count"] or 0, LINKS), 64)),
        }
        return found | {name: value for name, value in called.items() if value is not None}

    def settings(self, busy: bool) -> dict[str, Any]:
        found = {
            "compute_mode": self.ask("ComputeMode"),
            "clock": self.ask("ApplicationsClock", 0),
            "default_clock": self.ask("DefaultApplicationsClock", 0),
            "power_limit": self.ask("PowerManagementLimit"),
            "default_power_limit": self.ask("PowerManagementDefaultLimit"),
        }
        before = busy and self.ask("PerformanceState")
        found |= {"generation": self.ask("CurrPcieLinkGeneration"), "max_generation": self.ask("MaxPcieLinkGeneration")}
        found["at_full_power"] = busy and before == self.ask("PerformanceState") == 0
        return {} if self.errors else found

    def load(self) -> dict[str, Any]:
        temperature, rates = self.ask("TemperatureV", 0), self.ask("UtilizationRates")
        return {
            "temperature": self.ask("Temperature", 0) if temperature is None else temperature,
            "sm_clock": self.ask("ClockInfo", 1),
            "utilization": rates and rates.gpu,
            "power": self.ask("PowerUsage"),
        }

    def retired(self, *counts: int | None) -> int | None:
        if None in counts:
            counts = tuple(len(pages) for cause in (0, 1) if (pages := self.ask("RetiredPages", cause)) is not None)
        return sum(filter(None, counts)) if counts else None

    def links(self, count: int) -> dict[str, Any]:
        states = []
        for link, field in enumerate(self.fields([(LINK_STATE, link) for link in range(count)])):
            active = self.ask("NvLinkState", link)
            states.append(field if active is None or field == 2 else active)  # only the field tells asleep from down
        up = self.up = [link for link, state in enumerate(states) if state]
        errors: dict[str, int] = {}
        values = iter(self.fields([(field, link) for link in up for field in LINK_FIELDS.values()]))
        for link in up:
            counts = {name: next(values) for name in LINK_FIELDS}
            if counts["replays"] is None:
                counts |= {name: self.ask("NvLinkErrorCounter", link, n) for name, n in LINK_COUNTERS.items()}
            errors |= {f"{name} on NVLink {link}": value for name, value in counts.items() if value is not None}
        return {"links": None if set(states) == {None} else len(up), "link_errors": errors}

    def wiring(self, links: Sequence[int]) -> dict[str, Any]:
        minor, ends = self.ask("MinorNumber"), [self.ask("NvLinkRemotePciInfo", link) for link in links]
        return {"minor": minor, "peers": None if self.errors else [end.busId for end in ends if end]}

    def fabric(self) -> dict[str, Any] | None:
        for version in (nv.c_nvmlGpuFabricInfo_v3_t, nv.c_nvmlGpuFabricInfo_v2_t):
            if info := self.fill("GpuFabricInfoV", version()):
                cluster, status, clique, state = bytes(info.clusterUuid), info.status, info.cliqueId, info.state
                health = {"mask": info.healthMask, "summary": getattr(info, "healthSummary", 0)}
                break
        else:  # some releases of the binding lay the first version out wrongly
            if not (raw := self.fill("GpuFabricInfo", ctypes.create_string_buffer(128))):
                return None
            (cluster, status, clique, state), health = struct.unpack_from("16sIIB", raw), {}
        uuid = "-".join(part.hex() for part in struct.unpack("4s2s2s2s6s", cluster)) if any(cluster) else ""
        return {"state": state, "status": status, "cluster": uuid, "clique": clique, **health}

    def slices(self) -> list[dict[str, Any]]:
        handles = [self.ask("MigDeviceHandleByIndex", n) for n in range(self.ask("MaxMigDeviceCount") or 0)]
        slices = []
        for part in map(GpuReader, filter(None, handles)):
            sizes = part.ask("Attributes")
            attributes = {name: getattr(sizes, name) for name, _ in sizes._fields_} if sizes else {}
            names = {"uuid": part.ask("UUID") or "", "name": part.ask("Name") or ""}
            ids = {"gpu_instance": part.ask("GpuInstanceId"), "compute_instance": part.ask("ComputeInstanceId")}
            slices.append({**names, **ids, "attributes": attributes})
        return slices


class DriverReader:
    """Loads the library, polls its GPUs and listens for its events."""

    def __init__(self, binding: str, libraries: Sequence[str]) -> None:
        self.binding = binding
        self.libraries = libraries
        self.files: dict[str, int | None] = {}  # where the library came from
        self.about: dict[str, Any] = {}
        self.identities: dict[str, dict[str, Any]] = {}  # by UUID
        self.wirings: dict[str, tuple[list[int], dict[str, Any]]] = {}  # by UUID, with the links that were up
        self.addresses: dict[int | None, str] = {}  # by the value of a handle
        self.events: Any = None
        self.listening = False

    def load(self) -> bool:
        global nv
        for path in self.libraries:
            try:
                library = ctypes.CDLL(path)
                break
            except OSError:
                continue
        else:
            return False
        for name, older in OLDER_NAMES.items():
            if known := next((each for each in (name, *older) if hasattr(library, each)), None):
                setattr(library, name, getattr(library, known))
        with open("/proc/self/maps", errors="surrogateescape") as maps:
            mapped = {line[line.index("/") : -1] for line in maps if "/libnvidia-ml.so" in line}
        links = {os.path.join(os.path.dirname(path), "libnvidia-ml.so.1") for path in mapped}
        self.files = {path: inode(path) for path in mapped | links}
        sys.path.append(self.binding)
        import pynvml

        nv, pynvml.nvmlLib = pynvml, library
        return True

    def poll(self, last: Sequence[int], patience: float) -> None:
        """Asks each GPU in turn, those in `last` last, and moves on from one that takes longer than `patience`."""
        if any(inode(path) != was for path, was in self.files.items()):
            return send("upgraded")  # jobs get the new library, and only a new process can try that
        if not (nv or self.load()):
            return send("driver", {"error": NO_LIBRARY})
        try:
            if not self.about:
                nv.nvmlInit()
                cuda, self.events = call_or_none(nv.nvmlSystemGetCudaDriverVersion), call_or_none(nv.nvmlEventSetCreate)
                self.about = {"driver": call_or_none(nv.nvmlSystemGetDriverVersion) or "", "cuda": cuda or 0}
            order = sorted(range(nv.nvmlDeviceGetCount()), key=last.__contains__)
        except nv.NVMLError as error:
            return send("driver", {"error": error.value})
        send("driver", {**self.about, "gpus": [{"index": index} for index in order]})
        for index in order:
            spawn(self.read, index).join(patience)
        if self.events and not self.listening:
            self.listening = True
            spawn(self.listen)
        return None

    def read(self, index: int) -> None:
        found: dict[str, Any] = {"index": index}
        try:
            gpu = GpuReader(nv.nvmlDeviceGetHandleByIndex(index))
            pci = nv.nvmlDeviceGetPciInfo(gpu.handle)
            found["address"] = pci.busId or f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}"
            send("gpu", found)
            found["uuid"] = uuid = nv.nvmlDeviceGetUUID(gpu.handle)
        except nv.NVMLError as error:
            return send("gpu", {**found, "answered": True, "refusal": error.value})
        send("gpu", found)
        if self.events and handle_value(gpu.handle) not in self.addresses:
            self.addresses[handle_value(gpu.handle)] = found["address"]
            supported = gpu.ask("SupportedEventTypes")  # with one type too many, none is registered
            wanted = XID if supported is None else supported & EVENTS
            call_or_none(nv.nvmlDeviceRegisterEvents, gpu.handle, wanted, self.events)
        found |= (identity := self.identities.get(uuid) or gpu.identity())
        if not gpu.errors:
            self.identities[uuid] = identity
        found |= gpu.health()
        if not gpu.errors:
            found |= GpuReader(gpu.handle).settings(bool(found["pids"]))
        if found["pids"] and not gpu.errors:
            found |= GpuReader(gpu.handle).load()
        up, wiring = self.wirings.get(uuid, ([], {}))
        if (up != gpu.up or wiring.get("peers") is None) and LOST not in gpu.errors.values():
            wiring = GpuReader(gpu.handle).wiring(gpu.up)  # apart, as an error in this says nothing of its health
            self.wirings[uuid] = gpu.up, wiring
        return send("gpu", {**found, **wiring, "errors": gpu.errors, "answered": True})

    def listen(self) -> None:
        failing = False
        while True:
            try:
                event = nv.nvmlEventSetWait_v2(self.events, WAIT_MS)
            except nv.NVMLError as error:
                if error.value in LACKING:
                    return
                if error.value != TIMEOUT and not failing:
                    send("event", ("", 0))
                failing = error.value != TIMEOUT
                time.sleep(1 if failing else 0.05)  # with a GPU lost, each wait may fail at once
                continue
            address = self.addresses.get(handle_value(event.device))
            if address is None:  # nothing promises the same pointer
                address = getattr(call_or_none(nv.nvmlDeviceGetPciInfo, event.device), "busId", "")
            send("event", (address, event.eventData if event.eventType & XID else 0))


def call_or_none(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except nv.NVMLError:
        return None


def handle_value(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def serve() -> None:
    global _pipe
    _pipe, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):  # the library may print
        os.dup2(nowhere, stream)
    driver = DriverReader(sys.argv[1], sys.argv[2:])
    try:
        while True:
            spawn(driver.poll, *marshal.load(sys.stdin.buffer))
    finally:
        os._exit(0)


if __name__ == "__main__":
    serve()

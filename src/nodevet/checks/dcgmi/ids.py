"""Finds which GPU each of DCGM's ids stands for. A host engine that has run for long can number them its own way."""

import re

from nodevet.checks.active.gpus import TargetGpu
from nodevet.checks.dcgmi.report import DiagReport
from nodevet.checks.vendor.plan import VendorPlan
from nodevet.model import PCI_ADDRESS, Subject

_FIRST_ROW = re.compile(r"\| *(\d{1,3}) *\|")
_ADDRESS = re.compile(rf"PCI Bus ID: *({PCI_ADDRESS.pattern})", re.IGNORECASE)
_UUID = re.compile(r"Device UUID: *([\w-]+)")
_NO_ENGINE = re.compile(r"unable to (establish a connection|connect to host engine)", re.IGNORECASE)


class DcgmIds:
    """DCGM's ids and their subjects, from the output of `dcgmi discovery --list`."""

    def __init__(self, plan: VendorPlan, listing: str) -> None:
        self._plan = plan
        self._by_index = {
            gpu.device.index: gpu.subject for gpu in plan.listed if not gpu.amd and gpu.device.index is not None
        }
        # If no host engine runs, `dcgmi diag` starts its own, which numbers the GPUs as NVML does.
        self._subjects = self._by_index if _NO_ENGINE.search(listing) else self._read_listing(listing)

    def find_id(self, gpu: TargetGpu) -> int | None:
        return next((number for number, subject in self._subjects.items() if subject == gpu.subject), None)

    def subject_of(self, number: int, report: DiagReport) -> str:
        """The subject of a GPU in a report. One that can't be placed is called by its id, as in `gpu:dcgm-3`."""
        serial, unplaced = report.serials.get(number, ""), f"gpu:dcgm-{number}"
        same = [gpu.subject for gpu in self._plan.listed if serial and gpu.device.serial == serial]
        if len(same) == 1:  # the two GPUs of one board share a serial number
            return same[0]
        if self._subjects:
            return self._subjects.get(number, unplaced)
        # Nothing was listed, so no host engine answered. Only a serial number can speak against NVML's order.
        has_serials = all(gpu.device.serial for gpu in self._plan.listed)
        return unplaced if serial.isdigit() and has_serials else self._by_index.get(number, unplaced)

    def _read_listing(self, listing: str) -> dict[int, str]:
        by_uuid = {gpu.device.uuid: gpu.subject for gpu in self._plan.listed}
        subjects: dict[int, str] = {}
        number = None
        for line in listing.splitlines():
            if row := _FIRST_ROW.match(line):
                number = int(row[1])
            if number is None:
                continue
            if address := _ADDRESS.search(line):
                subjects.setdefault(number, Subject.gpu(address[1]))
            elif (uuid := _UUID.search(line)) and uuid[1] in by_uuid:
                subjects[number] = by_uuid[uuid[1]]
        return subjects

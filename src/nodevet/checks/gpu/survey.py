"""Turns what one run of the `gpu` check has read into findings."""

from collections import Counter
from collections.abc import Sequence

from nodevet.checks import failed, passed, skipped, unknown, warned
from nodevet.checks.gpu import presence
from nodevet.checks.gpu.known import NAMELESS, KnownGpus, gpu_name
from nodevet.checks.gpu.options import GpuOptions
from nodevet.host import allocation, amdgpu, gpus
from nodevet.host.nvml.readings import GpuReading, NvmlPoll, NvmlStatus
from nodevet.model import Finding, Remedy, Subject
from nodevet.model.text import counted

NO_DRIVER: dict[int, str] = {
    NvmlStatus.LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 cannot be loaded",
    NvmlStatus.DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
}
_BROKEN = (NvmlStatus.UNKNOWN, NvmlStatus.INSUFFICIENT_POWER, NvmlStatus.IRQ_ISSUE, NvmlStatus.RESET_REQUIRED)


class GpuSurvey:
    """The GPUs of one poll that are ours to judge. `cards` is None if AMD's could not be read."""

    def __init__(
        self,
        options: GpuOptions,
        known_gpus: KnownGpus,
        poll: NvmlPoll,
        cards: Sequence[amdgpu.AmdCard] | None,
        bus: Sequence[gpus.PciGpu],
    ) -> None:
        self.options = options
        self.known_gpus = known_gpus
        self.poll = poll
        self.cards = cards
        self.bus = bus
        open_to_us = [gpu for gpu in poll.gpus if gpu.refusal != NvmlStatus.NO_PERMISSION]
        self.confined = allocation.confined() or len(open_to_us) < len(poll.gpus)
        self._nvidia_on_bus = [card for card in bus if card.id.startswith("10de") and card.driver in ("", "nvidia")]
        slots = [Subject.gpu(card.address) for card in self._nvidia_on_bus]
        by_subject = known_gpus.assign_subjects(poll.gpus, slots)
        named = self.visible = {subject: gpu for subject, gpu in by_subject.items() if gpu in open_to_us}
        devices = [(gpu.index, self._uuids(subject, gpu)) for subject, gpu in named.items()]
        ours = presence.select_visible(gpus.visible_devices("CUDA_VISIBLE_DEVICES"), devices)
        self.nvidia = {subject: gpu for subject, gpu in named.items() if gpu.index in ours}

        # Beside NVIDIA's GPUs, one of AMD's with no error counters is for the display, and has no index that jobs use.
        self.mixed = bool(poll.gpus) or any(not known.amd for known in known_gpus.by_subject.values())
        names = gpus.visible_devices("ROCR_VISIBLE_DEVICES")
        ours = presence.select_visible(names, sorted((n, [card.uuid]) for card in cards or () for n in card.indices))
        self.amd = {
            Subject.gpu(card.address): card
            for card in cards or ()
            if (card.errors or not self.mixed or self._knows(card)) and (names is None or ours & {*card.indices})
        }

    @property
    def busy(self) -> bool:
        """Whether a process computes on any of our GPUs."""
        return any(gpu.busy for gpu in self.nvidia.values()) or any(card.busy for card in self.amd.values())

    def _uuids(self, subject: str, gpu: GpuReading) -> list[str]:
        known = self.known_gpus.by_subject.get(subject)
        return [gpu.uuid or (known.device.uuid if known else ""), *(part.uuid for part in gpu.slices)]

    def _knows(self, card: amdgpu.AmdCard) -> bool:
        return Subject.gpu(card.address) in self.known_gpus.by_subject

    def with_new_errors(self) -> list[str]:
        """The GPUs whose count of uncorrected errors has risen. Call it before they are judged."""
        known = self.known_gpus.by_subject
        counts = {
            subject: each.uncorrected for subject, each in known.items() if each.boot_id == self.known_gpus.boot_id
        }
        return [subject for subject, gpu in self.nvidia.items() if (gpu.uncorrected or 0) > (counts.get(subject) or 0)]

    def absent(self, in_container: bool) -> list[Finding]:
        """The findings about each GPU that its driver doesn't list. Call it once the others have been judged."""
        present, findings, absent = {*self.nvidia, *self.amd}, [], []
        # A GPU that doesn't tell its address may be any of those that seem absent.
        all_listed = self.poll.counted and not any(subject.startswith(NAMELESS) for subject in present)
        for subject, known in self.known_gpus.by_subject.items():
            if subject in present:
                continue
            sure = self.cards is not None if known.amd else all_listed
            if sure or (self.confined and known.device.index is None):
                absent.append(subject)
            else:
                findings.append(unknown(subject, f"cannot tell how {gpu_name(subject, known.device)} is"))
        if self.confined:
            return [*findings, *presence.report_not_visible(self.known_gpus, absent)]
        findings += presence.report_missing(self.known_gpus, absent, self.bus, self._why)
        if all_listed and self.cards is not None and not in_container:
            named = {finding.subject for finding in findings}
            findings += [each for each in presence.report_unlisted(present, self.bus) if each.subject not in named]
        return findings

    @property
    def _why(self) -> str:
        return f": {NO_DRIVER[self.poll.error]}" if self.poll.error in NO_DRIVER else ""

    def node(self, missing: int, in_container: bool) -> Finding:
        """The finding about the driver and the count. The `missing` GPUs have their own, which spare the others."""
        poll, node, count = self.poll, Subject.NODE, self.options.count or 0
        found = len(self.nvidia) + len(self.amd)
        if poll.hung:
            how = poll.hang_detail or f"no answer within {self.options.timeout}"
            return failed(node, "driver-hung", f"the NVIDIA driver hangs: {how}")
        if poll.crash:
            return unknown(node, f"the NVML child crashed: {poll.crash}")
        if poll.error == NvmlStatus.LIB_RM_VERSION_MISMATCH:
            message = "NVIDIA's libraries are of another version than its kernel module; reload the module or reboot"
            return failed(node, "driver-mismatch", message)
        if poll.error == NvmlStatus.GPU_IS_LOST:
            return failed(node, "gpu-lost", "NVML cannot start, as a GPU has fallen off the bus", Remedy.REBOOT)
        barred = poll.error in (NvmlStatus.NO_PERMISSION, NvmlStatus.OPERATING_SYSTEM)
        has_gpus = count or self.known_gpus.notes.seen or (self._nvidia_on_bus and not in_container)
        if poll.error in _BROKEN and has_gpus and not self.confined:
            return failed(node, "driver-error", f"NVML cannot start: {NvmlStatus.spell(poll.error)}")
        if not poll.counted and not (barred and self.confined and not count):
            return unknown(node, f"NVML cannot start: {NvmlStatus.spell(poll.error)}")
        if self.cards is None:
            return unknown(node, "cannot read /sys/class/drm")
        if found + missing < count and not presence.is_given_only_some():
            return failed(node, "gpu-count", f"found {found} GPUs, expected {count}{self._why}")
        if pinned := self._judge_version():
            return pinned
        unbound = [] if missing or count or self.confined or in_container else self._find_unbound(bool(found))
        if unbound:
            # Only a warning: this may be a laptop, or a host that lends its GPUs to virtual machines.
            why = "; the amdgpu driver has not taken them" if unbound[0].id.startswith("1002") else self._why
            message = f"found {counted(found, 'GPU')}, while the PCI bus has {found + len(unbound)}{why}"
            return warned(node, "gpu-count", message)
        if found or missing or count:
            return passed(node, counted(found, "GPU"))
        return passed(node, "no GPU is this host's") if self.bus and not self.confined else skipped("no GPU to watch")

    def _find_unbound(self, others_work: bool) -> list[gpus.PciGpu]:
        """The GPUs on the bus that no driver lists, and that have no sibling that works."""
        listed = {*self.nvidia, *(Subject.gpu(card.address) for card in self.cards or ())}
        working = {card.id for card in self.bus if Subject.gpu(card.address) in listed}
        models = Counter(card.id for card in self.bus)

        def is_for_jobs(card: gpus.PciGpu) -> bool:
            if card.id.startswith("10de"):
                return card in self._nvidia_on_bus and not self.poll.gpus and not (others_work and card.for_display)
            # A single card for a display may be a management controller's.
            return card.driver in ("", "amdgpu") and (models[card.id] > 1 or not card.for_display)

        return [card for card in self.bus if card.id not in working and is_for_jobs(card)]

    @property
    def _driver_version(self) -> str:
        return self.poll.driver or next((card.driver for card in self.amd.values()), "")

    def pins(self) -> dict[str, str | bool | list[str]]:
        """The options that describe these GPUs, as far as one value holds for all of them."""
        memories = [gpu.memory for gpu in self.nvidia.values()] + [card.memory for card in self.amd.values()]
        versions = sorted({gpu.vbios for gpu in self.nvidia.values()} | {card.vbios for card in self.amd.values()})
        modes = {gpu.mig for gpu in self.nvidia.values() if gpu.mig is not None}
        pins: dict[str, str | bool | list[str]] = {"driver": self._driver_version} if self._driver_version else {}
        if memories and min(memories) > max(memories) / 1.1:
            pins["memory"] = f"{min(memories) >> 20}MiB"
        if len(modes) == 1:
            pins["mig"] = modes.pop()
        if versions and all(versions):
            pins["vbios"] = versions[0] if len(versions) == 1 else versions
        return pins

    def _judge_version(self) -> Finding | None:
        wanted, version = self.options.driver, self._driver_version
        if not (wanted and version) or any(f"{version}.".startswith(f"{each}.") for each in wanted):
            return None
        return failed(Subject.NODE, "driver-version", f"the GPU driver is {version}, expected {' or '.join(wanted)}")

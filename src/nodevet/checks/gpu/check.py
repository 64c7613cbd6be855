import asyncio
import contextlib
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nodevet.checks import Check, Findings, skipped, warned
from nodevet.checks.gpu import fabric, labels
from nodevet.checks.gpu.known import GpuTimers, KnownGpus
from nodevet.checks.gpu.options import GpuOptions
from nodevet.checks.gpu.survey import NO_DRIVER, GpuSurvey
from nodevet.errors import BadInput
from nodevet.host import Host, Hung, allocation, amdgpu, boot, gpus
from nodevet.host.gpu_inventory import InventoryGpu
from nodevet.host.nvml.readings import GpuReading, NvmlPoll
from nodevet.host.nvml.session import NvmlSession
from nodevet.model import Finding, Outcome, Remedy, Subject
from nodevet.policy.codes import CodeTable

if TYPE_CHECKING:
    from nodevet.checks.gpu.fabric_manager import FabricManagerWatch
    from nodevet.checks.gpu.lagging import LagWatch
    from nodevet.checks.gpu.leftovers import LeftoverFinder
    from nodevet.checks.kernel.rules import Rules

BUS_EVERY = 20  # rounds between readings of the PCI bus, which has hundreds of devices, while nothing changes
XID_CONTAINED = 94
XID_DELAY = 0.7  # seconds by which that Xid may follow the rise in the count of errors
XID_LEAD = 60.0  # and by which it may have come before the poll that did not show the rise yet


@dataclass
class _GpuCheckState:
    """What the check keeps between polls, but not across a restart."""

    session: NvmlSession = field(default_factory=NvmlSession)
    busy: bool = False
    confined: bool = False
    driver_missing: bool | None = None  # None until a poll has told
    incomplete: bool = False  # a GPU was missing or didn't answer
    timers: GpuTimers = field(default_factory=GpuTimers)
    survey: GpuSurvey | None = None  # of the latest poll
    polled_at: float = 0.0  # in seconds since 1970
    leftovers: "LeftoverFinder | None" = None
    lags: "LagWatch | None" = None  # only while a GPU is busy
    fabric_manager: "FabricManagerWatch | None" = None  # only on a board with NVSwitches
    bus: Sequence[gpus.PciGpu] = ()
    in_container: bool = False
    bus_read: tuple[object, float] = (None, 0.0)  # with which GPUs listed, and when
    domain: str = ""


class GpuCheck(GpuOptions, tag="gpu"):
    """GPUs are present, answer, and are well: NVIDIA's through NVML, in a child process, and AMD's through sysfs.
    [GPUs](gpus.md) says what each code means and what clears it. It also makes the node's [labels](labels.md).

    Codes: `gpu-missing`, `gpu-count`, `gpu-lost`, `gpu-hung`, `gpu-error`, `gpu-power`, `gpu-interrupts`,
    `driver-hung`, `driver-error`, `driver-mismatch`, `driver-version`, `recovery-action`, `reset-required`, `xid-N`,
    `ecc-uncorrected`, `ecc-contained`, `ecc-corrected`,
    `remap-failed`, `remap-pending`, `repair-pending`, `retired-pages`, `retire-pending`, `sram-threshold`,
    `inforom-corrupt`, `gpu-slowdown`, `pcie-width`, `pcie-speed`, `nvlink-down`, `nvlink-errors`, `xgmi-down`,
    `gpu-memory`, `gpu-vbios`, `gpu-mig`, `gpu-partition`, `gpu-compute-mode`, `gpu-clocks`, `gpu-leftover`,
    `gpu-leftover-ended`, `gpu-hot`, `gpu-slow`, `fabric-manager`, `fabric-not-ready`,
    `fabric-failed`, `fabric-unhealthy`, `fabric-degraded`, `fabric-split`, `imex-nodes`, `ras-uncorrected`,
    `ras-deferred`, `ras-corrected`, `ras-bad-pages`.
    """

    async def run(self, host: Host) -> Findings:
        state, known_gpus = self._state, KnownGpus(self.notes, boot.boot_id(host))
        cards, asleep = None, False
        with contextlib.suppress(Hung, OSError):
            quickly = host.within(self.timeout / 4)
            asleep = not self.count and await gpus.all_asleep(quickly)
            cards = await amdgpu.cards(quickly)
        if asleep:
            state.driver_missing = False
            state.busy = any(card.busy for card in cards or ())
            await state.session.close(0)
            why = "the GPU is asleep, and asking would wake it"
            findings = [skipped(why, subject) for subject in (Subject.NODE, *known_gpus.by_subject)]
            return [*findings, *self._take_xids(known_gpus, confined=False)]

        seen = any(not known.amd and subject in self.notes.seen for subject, known in known_gpus.by_subject.items())
        expected = (seen and not allocation.confined()) or (self.count or 0) > len(cards or ())
        poll = await state.session.poll(host, expected=expected, afresh=state.incomplete)
        # A hang has used up the deadline, and the findings are still wanted.
        host_after = host.within(max(host.deadline - asyncio.get_running_loop().time(), 0.3))
        await self._read_bus(host_after, poll, cards or (), known_gpus)

        survey = state.survey = GpuSurvey(self, known_gpus, poll, cards, state.bus)
        findings = [*await self._judge_listed(host, survey), *survey.absent(state.in_container)]
        missing = sum(finding.code == "gpu-missing" for finding in findings)
        node = survey.node(missing, state.in_container)
        findings = [node, *findings, *await self._update_labels(host_after, survey, missing)]
        if poll.counted and all(gpu.address for gpu in poll.gpus):
            findings += known_gpus.report_removed({finding.subject for finding in findings})
        known_gpus.save()
        if not poll.crash:
            state.driver_missing = poll.error in NO_DRIVER
        state.confined = survey.confined
        state.busy = survey.busy or (state.busy and cards is None)  # a poll that could not tell is no proof of idleness
        too_few = (node.code, node.outcome) == ("gpu-count", Outcome.FAIL)
        state.incomplete = bool(missing) or too_few or not all(gpu.usable for gpu in survey.nvidia.values())

        findings += self._take_xids(known_gpus, survey.confined)
        if host.reset_wanted or any(finding.remedy is Remedy.RESET_GPU for finding in findings):
            await state.session.detach(host.deadline)
            findings += self._take_xids(known_gpus, survey.confined)
        return findings

    @property
    def source(self) -> str:
        return self.kind

    def adopt_options(self, others: Collection[Check]) -> None:
        """Takes the kernel log's `codes` for Xids, or NVML's event for the same error would overrule them."""
        logs = [check.codes for check in others if check.kind == "kernel_log" and (self.observes or not check.observes)]
        xids = {code: severity for codes in logs for code, severity in codes.items() if code.startswith("xid-")}
        self.codes = CodeTable(xids | self.codes)

    async def watch(self, host: Host) -> None:
        await self._state.session.wait_for_event()

    def heard(self, host: Host) -> list[Finding]:
        return [*self._take_xids(KnownGpus(self.notes, boot.boot_id(host)), self._state.confined)]

    async def release(self) -> None:
        self._state.busy = False
        self._state.timers = GpuTimers()
        self._state.lags = None
        await self._state.session.close()

    def labels(self) -> dict[str, str]:
        return {name: value for part in self.notes.data.get("labels", {}).values() for name, value in part.items()}

    def gpu_readings(self) -> Sequence[GpuReading]:
        return [gpu for gpu in self._state.survey.nvidia.values() if gpu.usable] if self._state.survey else ()

    def devices_in_use(self) -> bool:
        return self._state.busy

    def driver_missing(self) -> bool:
        return self._state.driver_missing is not False

    def has_polled(self) -> bool:
        return self._state.driver_missing is not None

    def describe(self) -> dict[str, str | bool | list[str]]:
        """The options that pin what the latest poll saw, for `nodevet init`."""
        return self._state.survey.pins() if self._state.survey else {}

    def inventory(self) -> list[InventoryGpu]:
        return KnownGpus(self.notes, "").inventory()

    @cached_property
    def _state(self) -> _GpuCheckState:
        return _GpuCheckState()

    @property
    def _rules(self) -> "Rules":
        """The rules of the kernel log's check, so that a site's change to an Xid holds for NVML's events too."""
        theirs = (getattr(check, "site_rules", None) for check in self.neighbours)
        return next(filter(None, theirs), None) or self._built_in_rules

    @cached_property
    def _built_in_rules(self) -> "Rules":
        from nodevet.checks.kernel.rules import Rules

        return Rules.load()

    async def _read_bus(
        self, host: Host, poll: NvmlPoll, cards: Sequence[amdgpu.AmdCard], known_gpus: KnownGpus
    ) -> None:
        state, listed = self._state, [gpu.address for gpu in poll.gpus] + [card.address for card in cards]
        before, then = state.bus_read
        due = state.incomplete or listed != before or host.clock() - then > BUS_EVERY * self.every
        if due and (listed or known_gpus.by_subject or not allocation.confined()):
            with contextlib.suppress(Hung, OSError):
                state.in_container = await allocation.in_container(host)  # first, as the bus misleads without it
                state.bus = await gpus.on_the_bus(host)
                if not (poll.gpus and await gpus.has_nvswitch(host)):
                    state.fabric_manager = None
                elif not state.fabric_manager:
                    from nodevet.checks.gpu.fabric_manager import FabricManagerWatch

                    state.fabric_manager = FabricManagerWatch()
                state.bus_read = listed, host.clock()

    async def _judge_listed(self, host: Host, survey: GpuSurvey) -> list[Finding]:
        if not (survey.nvidia or survey.amd):
            return []
        from nodevet.checks.gpu import listed

        contained = await self._find_contained(survey.with_new_errors())
        findings = list(listed.judge(survey, self._state.timers, contained, host.clock()))
        findings += self._judge_lags(survey, host.clock())
        left = host.deadline - asyncio.get_running_loop().time()
        return findings + await self._judge_processes(host.within(min(self.timeout / 4, max(left, 0.2))), survey)

    def _judge_lags(self, survey: GpuSurvey, now: float) -> list[Finding]:
        if not survey.busy:
            self._state.lags = None
            return []
        from nodevet.checks.gpu.lagging import LagWatch

        self._state.lags = self._state.lags or LagWatch()
        return list(self._state.lags.judge(survey, now))

    async def _find_contained(self, subjects: Collection[str]) -> set[str]:
        """Those of the GPUs that have had an Xid 94 since about the last poll, by NVML or by the kernel's log."""
        state = self._state
        since, state.polled_at = state.polled_at - XID_LEAD, time.time()

        notes = [check.notes for check in (self, *self.neighbours)]
        for each in notes:  # or they would excuse other errors after a restart
            each.contained = {subject: at for subject, at in each.contained.items() if at >= since}

        def find() -> set[str]:
            events = (event for event in state.session.pending_events() if event.xid == XID_CONTAINED)
            return {
                *(subject for each in notes for subject in each.contained),
                *(Subject.gpu(e.address) for e in events),
            }

        if subjects and not find().issuperset(subjects):
            await asyncio.sleep(XID_DELAY)
        return find() if subjects else set()

    async def _judge_processes(self, host: Host, survey: GpuSurvey) -> list[Finding]:
        """What is wrong with the processes on the GPUs, or with the fabric manager."""
        state, findings = self._state, []
        if state.fabric_manager and (usable := [gpu for gpu in survey.nvidia.values() if gpu.usable]):
            findings += await state.fabric_manager.judge(host, usable, in_container=state.in_container)
        if not survey.busy or state.in_container:  # where the driver's process ids are not ours
            state.leftovers = None
            return findings
        from nodevet.checks.gpu.leftovers import LeftoverFinder

        state.leftovers = state.leftovers or LeftoverFinder()
        with contextlib.suppress(Hung, OSError):  # a process that is stuck can block its readers
            findings += await state.leftovers.judge(host, survey)
        return findings

    def _take_xids(self, known_gpus: KnownGpus, confined: bool) -> Iterator[Finding]:
        for event in self._state.session.take_events():
            from nodevet.checks.kernel.xids import judge_xid

            known = known_gpus.by_subject.get(subject := Subject.gpu(event.address))
            if confined and not (known and known.device.index is not None):
                continue
            if finding := judge_xid(self._rules, subject, event.xid, event.time):
                self.notes.note_contained(finding)
                # With no evidence of its own, it doesn't displace the kernel's line, which says more.
                yield replace(finding, device=known.device if known else None, evidence="")

    async def _update_labels(self, host: Host, survey: GpuSurvey, missing: int) -> list[Finding]:
        """Updates those parts of the labels that this poll could tell. Returns what is wrong with the fabric."""
        parts, poll = dict(self.notes.data.get("labels", {})), survey.poll
        usable = [gpu for gpu in survey.nvidia.values() if gpu.usable]
        unreadable = len(survey.nvidia) - len(usable) + missing
        whole, findings = not (unreadable or any(gpu.errors for gpu in usable)), []
        if usable:
            parts["driver"] = labels.of_driver(poll)
            if whole or "gpus" not in parts:
                parts["gpus"] = labels.of_gpus(usable, unreadable, self.mig_strategy)
            clique, split = fabric.clique(usable)
            findings += [split] if split else await self._read_domain(host) if clique else []
            if whole or any(gpu.fabric for gpu in usable):
                parts["fabric"] = labels.of_fabric(clique, self._state.domain)
        elif poll.counted and not unreadable:
            parts = {}
        if parts or "labels" in self.notes.data:
            self.notes.data["labels"] = parts
        return findings

    async def _read_domain(self, host: Host) -> list[Finding]:
        try:
            self._state.domain = fabric.imex_domain(await gpus.imex_nodes(host, self.imex_nodes))
        except BadInput as error:
            self._state.domain = ""
            return [warned(Subject.NODE, "imex-nodes", f"{self.imex_nodes}: {error}")]
        except (Hung, OSError):
            pass
        return []

"""Finds the GPUs that a test may load: the node's, or in an allocation the job's."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from nodevet.checks.gpu.known import KnownGpus
from nodevet.checks.gpu.options import GpuOptions
from nodevet.checks.gpu.presence import select_visible
from nodevet.checks.gpu.survey import GpuSurvey
from nodevet.checks.notes import Notes
from nodevet.host import Host, Unreadable, amdgpu, gpus
from nodevet.host.nvml.readings import NvmlStatus
from nodevet.host.nvml.session import NvmlSession
from nodevet.model import Device

TIMEOUT = 30.0  # seconds; without persistence mode, the driver takes a while to wake eight GPUs


class TargetGpu(Struct, frozen=True, kw_only=True):
    """A GPU that a test may load."""

    subject: str
    address: str
    device: Device
    amd: bool = False
    setup: str = ""  # what sets its speed, beside its model: the driver, the power limit and the partitioning
    pids: tuple[int, ...] = ()  # of the processes that compute on it
    partitioned: bool = False  # by MIG, or by AMD's partitions
    answers: bool = True


async def find_gpus(host: Host) -> Sequence[TargetGpu]:
    """The GPUs to test, in the order of their addresses. Raises `Unreadable` if the driver can't list them."""
    chosen = host.workload.gpus
    return [gpu for gpu in await host.once(_list_gpus) if chosen is None or gpu.subject in chosen]


async def _list_gpus(host: Host) -> list[TargetGpu]:
    host, session = host.within(TIMEOUT), NvmlSession()
    try:
        poll = await session.poll(host, expected=True)
    finally:
        await session.close()
    barred = poll.error in (NvmlStatus.NO_PERMISSION, NvmlStatus.OPERATING_SYSTEM)
    if poll.hung or not (poll.counted or barred):
        why = "it hangs" if poll.hung else poll.crash or NvmlStatus.spell(poll.error)
        raise Unreadable(f"the NVIDIA driver cannot list the GPUs: {why}")
    survey = GpuSurvey(GpuOptions(), KnownGpus(Notes(), ""), poll, await amdgpu.cards(host), ())
    nvidia = [
        TargetGpu(
            subject=subject,
            address=gpu.address,
            device=Device(gpu.uuid, gpu.index, gpu.product, gpu.serial),
            setup=_describe_setup(poll.driver, (gpu.power_limit or 0) // 1000),
            pids=tuple(gpu.pids),
            partitioned=bool(gpu.mig),
            answers=gpu.usable,
        )
        for subject, gpu in survey.nvidia.items()
    ]
    amd = [
        TargetGpu(
            subject=subject,
            address=card.address,
            device=Device(
                card.uuid, None if survey.mixed else min(card.indices, default=None), card.product, card.serial
            ),
            amd=True,
            setup=_describe_setup(card.driver, (card.power_limit or 0) // 10**6, card.partitioning),
            pids=card.pids,
            partitioned=len(card.indices) > 1,
            answers=not card.unknown_to_rocm,
        )
        for subject, card in _narrow_by_hip(survey.amd).items()
    ]
    return sorted([*nvidia, *amd], key=lambda gpu: gpu.subject)


def _narrow_by_hip(cards: Mapping[str, amdgpu.AmdCard]) -> Mapping[str, amdgpu.AmdCard]:
    """Those that HIP's own variable leaves. It counts among the cards that `ROCR_VISIBLE_DEVICES` has left."""
    rocr, hip = gpus.visible_devices("ROCR_VISIBLE_DEVICES"), gpus.visible_devices("HIP_VISIBLE_DEVICES")
    if hip is None and rocr is None:  # Slurm gives CUDA's variable the same numbers as ROCR's, and means the same GPUs
        hip = gpus.visible_devices("CUDA_VISIBLE_DEVICES")
    if hip is None:
        return cards
    order = [
        (rocr or []).index(str(n)) if str(n) in (rocr or []) else n for card in cards.values() for n in card.indices
    ]
    owners = [subject for subject, card in cards.items() for _ in card.indices]
    subjects = [subject for _, subject in sorted(zip(order, owners, strict=True))]
    chosen = select_visible(hip, [(n, [cards[subject].uuid]) for n, subject in enumerate(subjects)])
    return {subjects[n]: cards[subjects[n]] for n in chosen}


def _describe_setup(driver: str, watts: int, partitioning: str = "") -> str:
    return ", ".join(filter(None, (driver and f"driver {driver}", f"{watts} W" if watts else "", partitioning)))

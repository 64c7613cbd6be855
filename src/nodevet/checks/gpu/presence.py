"""Decides which GPUs are ours to judge, and whether they are all there."""

import re
from collections.abc import Collection, Iterator, Sequence

from msgspec.structs import replace

from nodevet.checks import failed, lost, skipped, warned
from nodevet.checks.gpu.known import KnownGpus
from nodevet.host import gpus
from nodevet.model import Finding, Subject

_OUR_DRIVERS = ("", "nvidia", "amdgpu")
_IN_A_LAPTOP = re.compile(r"Laptop|Max-Q$|Max-Q Design|Mobile|GeForce MX")


def select_visible(names: Sequence[str] | None, devices: Sequence[tuple[int, Sequence[str]]]) -> set[int]:
    """The indices that `names` picks. `devices` holds the index and UUIDs of each device that we may open."""
    indices = [index for index, _ in devices]
    if names is None:
        return set(indices)
    numbers = [int(name) for name in names if re.fullmatch(r"[0-9]{1,6}", name)]
    if len(set(numbers)) >= len(devices):  # a device cgroup has chosen already, and may have renumbered them
        return set(indices)
    if any(number >= len(devices) for number in numbers):
        chosen = set(indices) & set(numbers)
    else:
        chosen = {indices[number] for number in numbers}
    # The old name of a MIG device is `MIG-GPU-uuid/instance/instance`.
    prefixes = tuple(name.lower().replace("mig-gpu-", "gpu-").partition("/")[0] for name in names)
    return chosen | {index for index, uuids in devices if any(uuid.lower().startswith(prefixes) for uuid in uuids)}


def is_given_only_some() -> bool:
    """Whether a variable names some GPUs as ours. The site's `count` is then about more than we can see."""
    in_container = gpus.visible_devices("NVIDIA_VISIBLE_DEVICES") not in (None, [], ["void"])
    return in_container or any(gpus.visible_devices(f"{api}_VISIBLE_DEVICES") is not None for api in ("CUDA", "ROCR"))


def report_not_visible(known_gpus: KnownGpus, absent: Collection[str]) -> Iterator[Finding]:
    """Skips the GPUs that we can't see from inside an allocation, as they are somebody else's."""
    for subject in absent:
        known = known_gpus.by_subject[subject]
        known.device = replace(known.device, index=None)
        yield skipped("it is not in this allocation", subject)


def report_missing(
    known_gpus: KnownGpus, absent: Collection[str], bus: Sequence[gpus.PciGpu], why: str
) -> Iterator[Finding]:
    """Reports the GPUs that once answered and are now absent, unless they were moved or given to another driver."""
    cards = {Subject.gpu(card.address): card for card in bus}
    for subject in absent:
        known, card = known_gpus.by_subject[subject], cards.get(subject)
        given_away = card and card.driver not in _OUR_DRIVERS
        if subject not in known_gpus.notes.seen or given_away or known_gpus.has_moved(subject):
            known_gpus.remove(subject)
            continue
        device = known.device = replace(known.device, index=None)  # those after it have moved up
        what = " ".join(filter(None, (device.product, device.uuid)))
        message = f"GPU {subject[4:]}{what and f' ({what})'} was seen before, and is missing"
        optional = known_gpus.notes.seen[subject] == "removable" or _IN_A_LAPTOP.search(device.product)
        yield lost((warned if optional else failed)(subject, "gpu-missing", message + ("" if known.amd else why)))


def report_unlisted(listed: Collection[str], bus: Sequence[gpus.PciGpu]) -> Iterator[Finding]:
    """Reports the GPUs on the bus that their driver doesn't list, although it lists others."""
    working = {card.id for card in bus if Subject.gpu(card.address) in listed}
    nvidia_works = any(model.startswith("10de") for model in working)
    for card in bus:
        subject = Subject.gpu(card.address)
        # With no driver, a card of another model may well be one that the driver doesn't support.
        wanted = (card.driver == "nvidia" and nvidia_works) or (card.driver in _OUR_DRIVERS and card.id in working)
        if wanted and subject not in listed and not card.removable:
            yield failed(subject, "gpu-missing", f"GPU {subject[4:]} is on the PCI bus, but its driver doesn't list it")

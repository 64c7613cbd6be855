"""Names the node's hardware, so that only nodes that are built alike are compared."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable

from nodevet.host import cpus
from nodevet.host.view import Host, Unreadable

_MODEL = re.compile(r"^(?:model name|CPU part|cpu)[ \t]*:[ \t]*(.+)", re.MULTILINE)  # x86, Arm and POWER


def describe(host: Host, gpu_products: Iterable[str]) -> str:
    """Such as `224 x Intel(R) Xeon(R) Platinum 8480C, 8 x NVIDIA H100`."""
    processors = ""
    with contextlib.suppress(OSError, Unreadable):
        with open(host.path("/proc/cpuinfo"), errors="replace") as file:
            model = _MODEL.search(file.read(4096))  # the whole file would wake every core
        processors = f"{cpus.online(host)} x {model[1].strip() if model else 'CPU'}"
    gpus = [f"{count} x {product or 'GPU'}" for product, count in sorted(Counter(gpu_products).items())]
    return ", ".join(filter(None, (processors, *gpus)))

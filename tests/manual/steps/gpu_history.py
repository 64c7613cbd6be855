"""The steps of docs/fleet/gpu-history.md."""

from agents import until
from manual.fleet import H100, SLOTS, off_the_bus, start_hub

from nodevet.model import Gpu

UUID = "GPU-5c1f0b7e-92d4-4a6b-8e31-0f7a2c9d4b58"


def a_bad_gpu_comes_back(node):
    def bad_gpu(slot):
        return [Gpu(SLOTS[slot], "healthy", UUID, slot, H100, "1654922001234")]

    hub = start_hub(node)
    first, second = hub.node("gpu017", gpus=bad_gpu(3)), hub.node("gpu042")
    first.tell(off_the_bus(uuid=UUID), gpus=bad_gpu(3))
    first.tell(gpus=[Gpu(SLOTS[3], "healthy", "GPU-new", 3, H100, "1654922005678")])
    second.tell(gpus=bad_gpu(4))
    until(lambda: hub.events("gpu-returned"), "the hub to see the return")

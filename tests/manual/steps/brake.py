"""The steps of docs/fleet/brake.md."""

from hubs import fault
from manual.fleet import SLOTS, connect, start_hub

from nodevet.api.fleet import CLIQUE


def a_rack_fails(node):
    start_hub(node)
    rack = connect(node, "gpu[001-004]", labels={CLIQUE: "7b00ff6d-c0aa-45e1-9e07-e1e14be99c00.4"})
    connect(node, "gpu[005-020]", labels={CLIQUE: "0c52e9f4-31d7-4b0a-8f5e-6a1d2c3b4e5f.1"})
    about = {"subject": SLOTS[0], "remedy": "reset_gpu", "message": "GPU 0 had a fatal NVLink error"}
    for made_up, ago in zip(rack.values(), (240, 180, 120, 60), strict=True):
        made_up.tell(fault("xid-145", ago=ago, **about))

"""The steps of docs/fleet/cliques.md."""

from manual.fleet import connect, off_the_bus, start_hub

from nodevet.api.fleet import CLIQUE, DRIVER, GPU_COUNT


def two_racks(node):
    start_hub(node)
    usual = {DRIVER: "580.65.06", GPU_COUNT: "4"}
    nodes = connect(node, "gpu[001-018]", labels=usual | {CLIQUE: "7b968a6d-c8aa-45e1-9e07-e1e51be99c31.1"})
    nodes |= connect(node, "gpu[019-036]", labels=usual | {CLIQUE: "0c52e9f4-31d7-4b0a-8f5e-6a1d2c3b4e5f.1"})
    connect(node, "cpu[01-04]")
    nodes["gpu017"].tell(off_the_bus())
    nodes["gpu022"].labels = nodes["gpu022"].labels | {DRIVER: "570.86.15"}
    nodes["gpu022"].tell()

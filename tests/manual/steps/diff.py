"""The steps of docs/fleet/diff.md."""

from manual.fleet import H100, connect, gpus, start_hub

from nodevet.api.fleet import DRIVER

USUAL = {
    "system": "PowerEdge XE9680",
    "CPU model": "Intel(R) Xeon(R) Platinum 8480C",
    "GPU id": H100,
    "InfiniBand rate": "400 Gb/s",
    "config checks.scratch": "aa",
}
ODD = {
    "gpu007": {"config checks.scratch": "bb"},
    "gpu012": {
        "InfiniBand rate": "400 Gb/s, but 1 at 200 Gb/s",
        "devices of InfiniBand rate": "mlx5_2 port 1: 200 Gb/s",
    },
}


def some_nodes_differ(node):
    start_hub(node)
    for name, made_up in connect(node, "gpu[001-016]").items():
        made_up.labels = {DRIVER: "570.86.15" if name == "gpu003" else "580.65.06"}
        kernel = "6.8.0-45-generic" if name <= "gpu008" else "6.8.0-51-generic"
        standing = made_up._standing(gpus=gpus())
        standing.facts.update(USUAL | {"kernel": kernel} | ODD.get(name, {}))
        made_up.ask(standing=standing)

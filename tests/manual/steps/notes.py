"""The steps of docs/fleet/notes.md."""

from manual.fleet import connect, start_hub


def a_fleet(node):
    start_hub(node)
    connect(node, "gpu017")

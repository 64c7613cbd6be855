"""The steps of docs/develop/writing-a-check.md."""

import shutil

from manual.page import ROOT


def the_plug_in_is_installed(node):
    """As pip would install it, but into a folder of its own."""
    folder = node.folder("plug-in")
    shutil.copy(ROOT / "examples/plug-in/nodevet_fans.py", folder)
    node.save(folder / "nodevet_fans-1.dist-info/METADATA", "Name: nodevet-fans\nVersion: 1\n")
    node.save(folder / "nodevet_fans-1.dist-info/entry_points.txt", "[nodevet.checks]\nfans = nodevet_fans:Fans\n")
    node.save("conf.d/hidden.toml", {"checks.fans": {"timeout": "100s"}})
    node.type(f"export PYTHONPATH={folder}")

"""A made-up NVMe drive, and a script in the place of smartctl."""

import json

from checks.parts import mount
from checks.test_drive import log, nvme


def a_drive_is_failing(node):
    nvme(node.machine, serial="S64HNE0T500417")
    mount(node.machine, "/scratch", source="/dev/nvme0n1p1")
    tools = node.folder("tools")
    node.save(tools / "smartctl", f"#!/bin/sh\necho '{json.dumps(log(warning=4))}'; exit 8\n")
    node.type(f"PATH={tools}:$PATH")
    node.agent.check("drives", "drive")
    node.agent.write()

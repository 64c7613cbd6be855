"""Every kind of injection, by the group under which the report counts it."""

from campaign import changes, faults, fleet, holds, lookalikes, storms, upsets

GROUPS = {
    "faults": [kind for kind in faults.ALL if kind not in faults.STORMY],
    "storms": [*storms.ALL, *(kind for kind in faults.ALL if kind in faults.STORMY)],
    "look-alikes": lookalikes.ALL,
    "upsets": upsets.ALL,
    "changes": changes.ALL,
    "holds": holds.ALL,
    "on all nodes": fleet.ALL,
}
NAMES = [kind.__name__ for group in GROUPS.values() for kind in group]
# What the campaign of 0.1.0 did not have. A node of that release gets none of it, and one fault at a time.
NEW = {*faults.BY_OPERATOR, *GROUPS["storms"], upsets.kill_on_full_disk, *changes.ALL, *holds.ALL}

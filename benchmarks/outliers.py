"""Finding the slow device in simulated fleets, and how long the comparison takes.

Each node has eight devices, and one device in 64 is 15% slow. The spread is mostly the devices' own, so a second run
can't average it away.
"""

import sys
import time

from harness import CHECKOUT, Figure

from nodevet.policy import outliers

DEVICES = 320_000  # for each figure
SIZES = 8, 64, 1000, 10_000
FIRST_SEED = 1_000_000  # the rules were tuned on lower ones


def measure(installation):
    sys.path.append(str(CHECKOUT / "tests"))
    from simulated_fleet import Fleet

    for spread in 0.02, 0.03:
        for nodes, hub in (*((size, True) for size in SIZES), (8, False)):
            slow = missed = false = 0
            for seed in range(FIRST_SEED, FIRST_SEED + DEVICES // 8 // nodes):
                fleet = Fleet(seed, nodes, spread, slow=nodes // 8)
                found = fleet.find_outliers(hub=hub)
                slow += len(fleet.slow)
                missed += len(fleet.slow - found)
                false += len(found - fleet.slow)
            name, has_target = f"{spread:.0%} spread, {f'{nodes} nodes' if hub else 'no hub'}", spread == 0.02 and hub
            yield Figure(f"{name}: slow ones missed", 100 * missed / slow, "%", 1 if has_target else None)
            yield Figure(
                "  false faults in 10,000 devices", 1e4 * false / (DEVICES - slow), "", 1 if has_target else None
            )
    measurements = Fleet(FIRST_SEED, SIZES[-1], 0.02, slow=100).run()
    began = time.process_time()
    outliers.compare_nodes(measurements)
    yield Figure("comparing 10,000 nodes, one number a GPU", time.process_time() - began, "CPU-s", 5)

"""Runs the named benchmarks, or all, and prints each figure beside its target. Exits 1 if one misses.

A benchmark is a module in this folder whose `measure(installation)` yields figures.
"""

import argparse
import importlib
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from harness import Installation

NAMES = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - {"run", "harness", "crowd"})


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB, "
        f"Linux {platform.release()}, Python {platform.python_version()}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = " ".join(parser.parse_args().names).replace(",", " ").split() or NAMES
    for stranger in set(names) - set(NAMES):
        parser.error(f"no benchmark is named {stranger!r}; there are {', '.join(NAMES)}")
    sys.stdout.reconfigure(line_buffering=True)
    print(machine())
    missed = False
    with tempfile.TemporaryDirectory(prefix="nodevet-bench-", dir="/tmp") as folder:
        installation = Installation(Path(folder))
        print(f"A wheel of this tree, installed by pip {installation.pip_version}")
        for name in names:
            benchmark = importlib.import_module(name)
            print(f"\n{name}: {benchmark.__doc__.splitlines()[0]}")
            for figure in benchmark.measure(installation):
                print(f"  {figure}")
                missed |= figure.missed
            print(f"  (load average at the end: {os.getloadavg()[0]:.1f})")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""The programs that load the processors, the memory and the drives for the tests.

Each is a module with a function `main`. It runs in a child with no site packages, so it imports only the standard
library and its neighbours.
"""

import os
import sys

LAUNCHER = (sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "launcher.py"))


def command(module: str, *arguments: str) -> list[str]:
    """The command line that runs one of these modules."""
    return [*LAUNCHER, module, *arguments]

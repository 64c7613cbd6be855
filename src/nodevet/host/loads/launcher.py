"""Starts the module of this folder that the first argument names. It runs by path."""

import importlib
import os
import sys

if __name__ == "__main__":
    # The packages above this one would import most of the agent, and each forked worker would pay for that.
    folder = os.path.dirname(__file__)
    for name in ("nodevet.host", "nodevet"):
        folder = os.path.dirname(folder)
        package = sys.modules[name] = type(sys)(name)
        package.__path__ = [folder]
    importlib.import_module(f"nodevet.host.loads.{sys.argv[1]}").main(*sys.argv[2:])

"""The kind `gpu`."""

from nodevet.checks.gpu.check import Gpu

__all__ = ["Gpu"]

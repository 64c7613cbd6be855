"""The kind `gpu`."""

from nodevet.checks.gpu.check import GpuCheck

__all__ = ["GpuCheck"]

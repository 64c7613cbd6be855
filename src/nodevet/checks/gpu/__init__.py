"""The kind `gpu`."""

from nodevet.checks.gpu.check import GpuCheck as GpuCheck

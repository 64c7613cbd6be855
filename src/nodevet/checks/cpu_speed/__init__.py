"""The kind `cpu_speed`."""

from nodevet.checks.cpu_speed.check import CpuSpeed as CpuSpeed

"""The kind `memory_speed`."""

from nodevet.checks.memory_speed.check import MemorySpeed as MemorySpeed

"""NVIDIA's management library, kept in a child: its calls take no timeout, and being attached blocks a reset."""

from nodevet.host.nvml.readings import FabricInfo, GpuReading, MigReading, NvmlEvent, NvmlPoll, NvmlStatus
from nodevet.host.nvml.session import NvmlSession

__all__ = ["FabricInfo", "GpuReading", "MigReading", "NvmlEvent", "NvmlPoll", "NvmlSession", "NvmlStatus"]

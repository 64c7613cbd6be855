"""NVIDIA's management library, kept in a child: its calls take no timeout, and being attached blocks a reset."""

from nodevet.host.nvml.readings import Fabric, NvmlEvent, NvmlPoll, NvmlStatus, Reading, Slice
from nodevet.host.nvml.session import NvmlSession

__all__ = ["Fabric", "NvmlEvent", "NvmlPoll", "NvmlSession", "NvmlStatus", "Reading", "Slice"]

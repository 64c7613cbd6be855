"""NVIDIA's management library, kept in a child: its calls take no timeout, and being attached blocks a reset."""

from nodevet.host.nvml.readings import Event, Fabric, Reading, Slice, Snapshot, Status
from nodevet.host.nvml.session import Session

__all__ = ["Event", "Fabric", "Reading", "Session", "Slice", "Snapshot", "Status"]

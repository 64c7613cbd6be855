"""The kinds of check, one to a module, and the interface for kinds in other packages."""

from nodevet.checks.base import Check, Findings, HostPath, StreamCheck, failed, lost, passed, skipped, unknown, warned

__all__ = ["Check", "Findings", "HostPath", "StreamCheck", "failed", "lost", "passed", "skipped", "unknown", "warned"]

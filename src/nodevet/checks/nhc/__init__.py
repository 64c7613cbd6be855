"""LBNL NHC's configuration files, run as NHC would run them."""

from nodevet.checks.nhc.kind import Nhc

__all__ = ["Nhc"]

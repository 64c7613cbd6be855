"""The kind `dcgmi`."""

from nodevet.checks.dcgmi.check import Dcgmi as Dcgmi

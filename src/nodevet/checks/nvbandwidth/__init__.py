"""The kind `nvbandwidth`."""

from nodevet.checks.nvbandwidth.check import Nvbandwidth as Nvbandwidth

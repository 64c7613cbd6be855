"""The kind `pytorch`."""

from nodevet.checks.pytorch.check import PyTorchTest as PyTorchTest

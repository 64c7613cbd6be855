"""The kind `nccl_tests`."""

from nodevet.checks.nccl_tests.check import NcclTests as NcclTests

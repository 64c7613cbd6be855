"""The kind `perftest`.

`ports` finds what to test, `ends` runs the two ends of `ib_write_bw`, on one node or on two, and `output` reads them.
"""

from nodevet.checks.perftest.check import Perftest as Perftest

"""How much a test is to do."""

from typing import NamedTuple

TERM_GRACE = 5.0  # seconds from SIGTERM to SIGKILL, in which a test's program can cancel its load
HOT = 60.0  # seconds of sustained load from which the hardware is warmer, and slower, than in a short run


class Workload(NamedTuple):
    brief: bool = False  # a preflight: only what finds most in the least time
    sustain: float = 0.0  # a burn-in: seconds to keep up a sustained load, beyond the usual. The deadline grows by it
    gpus: frozenset[str] | None = None  # the subjects of the GPUs that it may load; None means all that it can see

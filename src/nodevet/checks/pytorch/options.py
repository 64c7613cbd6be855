"""The options of the kind `pytorch`."""

from enum import StrEnum

from nodevet.checks.active.base import ActiveTest
from nodevet.config import Duration, OptionError

MAX_CPUS = 64


class PyTorchPart(StrEnum):
    HOST_COPY = "host_copy"
    MEMORY = "memory"
    KNOWN_ANSWER = "known_answer"
    GEMM = "gemm"
    ALL_REDUCE = "all_reduce"
    PEER_COPY = "peer_copy"


class PyTorchOptions(ActiveTest):
    python: str = ""
    """The interpreter that has PyTorch. If you don't set it, nodevet looks for one."""
    user: str = ""
    """Root runs the interpreter as this user."""
    env: dict[str, str] = {}
    """Variables to add to the interpreter's environment."""
    run_only: tuple[PyTorchPart, ...] = ()
    """Runs only these parts: `host_copy`, `memory`, `known_answer`, `gemm`, `all_reduce` or `peer_copy`."""
    gemm_for: Duration = Duration(15)
    """How long the sustained GEMM runs."""
    hang_after: Duration = Duration(60)
    """A device hangs if it does not answer for this long."""
    cpus: int = 0
    """Tests this many CPUs in place of the GPUs, to try the test on any machine. At most 64."""

    def __post_init__(self) -> None:
        if "/" in self.python and not self.python.startswith("/"):
            raise OptionError("python", "must be an absolute path, or the name of a program on the PATH")
        if not 0 <= self.cpus <= MAX_CPUS:
            raise OptionError("cpus", f"must be from 0 to {MAX_CPUS}")
        if any(not name or "=" in name for name in self.env):
            raise OptionError("env", "the name of a variable must not be empty or hold `=`")
        if not 0 < self.gemm_for < self.timeout:
            raise OptionError("gemm_for", f"must be more than 0, and less than the timeout of {self.timeout}")
        if not self.hang_after:
            raise OptionError("hang_after", "must be more than 0")

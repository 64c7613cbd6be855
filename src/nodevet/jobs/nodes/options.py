"""The options of `nodevet run` that each of a job's nodes needs."""

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from nodevet.api.endpoint import Endpoint
from nodevet.api.gate import for_this_node
from nodevet.jobs.gate import Gate, say
from nodevet.jobs.gate_factory import make_gate
from nodevet.jobs.nodes.messages import RunMark


class GuardOptions(Struct, frozen=True, kw_only=True):
    """`config` and `endpoint` still have their `%n`."""

    mark: RunMark
    config: str | None = None
    endpoint: str | None = None
    scripts: tuple[str, ...] = ()
    script_timeout: float = 60.0
    gpus: str | None = None
    all_gpus: bool = False  # the environment names only some of the job's GPUs
    every: float = 30.0

    def make_gate(self, log: Callable[[str], object] = say) -> Gate:
        """The gate of the node where it is called."""
        config = None if self.config is None else Path(for_this_node(self.config))
        endpoint = None if self.endpoint is None else Endpoint.parse(for_this_node(self.endpoint))
        return make_gate(config, endpoint, self.scripts, self.script_timeout, log=log)

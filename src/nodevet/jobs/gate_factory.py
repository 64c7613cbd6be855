"""Makes a `Gate` from a guard's options."""

from collections.abc import Callable, Sequence
from pathlib import Path

from nodevet.api.endpoint import Endpoint, discover
from nodevet.api.gate import default_sockets
from nodevet.errors import BadInput
from nodevet.jobs.gate import Gate, say


def make_gate(
    config: Path | None,
    endpoint: Endpoint | None,
    scripts: Sequence[str],
    timeout: float,
    cache: float = 0,
    log: Callable[[str], object] = say,
) -> Gate:
    """Raises `BadInput` for a mistake in `config`, or an endpoint that is no socket."""
    where = endpoint or discover(config)
    if where.host:
        raise BadInput(f"a guard asks the agent of its own node, on a socket, and not {where}")
    others = [] if endpoint else default_sockets()
    sockets = [*dict.fromkeys([where.path, *others] if config else [*others, where.path])]
    fallback = None
    if config or scripts or cache:
        from nodevet.jobs.fallback import Fallback
        from nodevet.jobs.health_check import health_checks

        fallback = Fallback(config, health_checks(scripts, timeout), cache)
        fallback.require_valid_config(sockets)
    return Gate(sockets, named=bool(endpoint or config), fallback=fallback, log=log)

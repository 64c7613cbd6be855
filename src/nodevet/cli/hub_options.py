"""The options that find a hub, and what its orders are given."""

import functools
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from nodevet.api.endpoint import Endpoint
from nodevet.api.hub_access import discover
from nodevet.api.hub_client import HubClient
from nodevet.cli import options


def seconds_until(until: datetime | None) -> float:
    """The length of a period, as an order has it: the hub's clock may differ from ours. 0 ends the period."""
    return max(0.0, (until - datetime.now(UTC)).total_seconds()) if until else 0.0


def with_hub(command: options.Command) -> options.Command:
    """Passes the command a `HubClient`."""

    @options.config
    @options.endpoint
    @click.option("--tls-ca", type=options.FILE, metavar="FILE", help="For TCP: the CA of the hub. Default: fleet.ca.")
    @options.token_file
    @click.option("--timeout", type=options.DURATION, help="How long to wait for the hub. Default: 30s.")
    @functools.wraps(command)
    def connected(
        config: Path | None,
        endpoint: Endpoint | None,
        tls_ca: Path | None,
        token_file: Path | None,
        timeout: float | None,
        **others: Any,
    ) -> Any:
        return command(HubClient(discover(config, endpoint, tls_ca, token_file), timeout=timeout or 30), **others)

    return connected

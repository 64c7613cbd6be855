"""The hub's configuration file, and its `[hub]` table."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from nodevet.api import gate
from nodevet.api.endpoint import Endpoint
from nodevet.api.hub_access import own_socket
from nodevet.api.node_count import NodeCount, NodeCountOrZero
from nodevet.config import Document, Duration, OptionError, decode, suggest
from nodevet.config.document import AGENT_TABLES
from nodevet.config.groups import Group
from nodevet.notify.options import NotifyOptions

TABLES = ("hub", "notify", "fleet")
DATABASE = "NODEVET_HUB_DATABASE"  # keeps a password out of the file


def _default_state_dir() -> Path:
    return Path(f"{gate.user_folder()}/hub" if os.geteuid() else "/var/lib/nodevet-hub")


class HubOptions(Struct, frozen=True, kw_only=True):
    endpoint: Endpoint = field(default_factory=own_socket)
    listen: Endpoint | None = None
    state_dir: Path = field(default_factory=_default_state_dir)
    database: str = ""
    credentials: Path | None = None
    operator_group: Group | None = None
    silent_after: Duration = Duration(60)
    max_out: NodeCountOrZero | None = None
    at_once: NodeCount = NodeCount(5, percent=True)
    per_hour: NodeCount = NodeCount(20, percent=True)
    tests_at_once: NodeCount = NodeCount(2, percent=True)
    permit_for: Duration = Duration(900)
    reboot_for: Duration = Duration(3600)
    incident_nodes: int = 3
    incident_within: Duration = Duration(600)
    return_within: Duration = Duration(600)
    history_for: Duration = Duration(90 * 86400)
    measurements_for: Duration = Duration(30 * 86400)

    def __post_init__(self) -> None:
        if self.listen and self.listen.path:
            raise OptionError("listen", "must be IP:PORT; the socket's path is hub.endpoint")
        for key in ("silent_after", "permit_for", "reboot_for", "history_for", "measurements_for"):
            if getattr(self, key) < 0.5:
                raise OptionError(key, "must be at least 0.5s")
        if self.incident_nodes < 2:
            raise OptionError("incident_nodes", "must be at least 2")


class HubSettings(Struct, frozen=True):
    hub: HubOptions
    notify: NotifyOptions | None = None


def load(file: Path | None, schedulers: Iterable[str] = (), **overrides: object) -> HubSettings:
    """Reads the hub's configuration. `overrides` are keys of `[hub]`.

    It ignores the tables of an agent and its schedulers, since one host may run both.
    """
    document = Document.load(file)
    for unknown in document.unknown_keys((*TABLES, *AGENT_TABLES, *schedulers)):
        belongs = "it belongs under [hub]" if unknown in HubOptions.__struct_fields__ else suggest(unknown, TABLES)
        raise document.error(unknown, f"unknown table; {belongs}")
    table = document.table("hub")
    options = decode(table, HubOptions)
    options = replace(options, endpoint=options.endpoint.beside(table.origins.get(table.find("endpoint") or "")))
    options = replace(options, database=os.environ.get(DATABASE, "").strip() or options.database)
    notify = decode(document.table("notify"), NotifyOptions) if "notify" in document.values else None
    return HubSettings(replace(options, **{key: value for key, value in overrides.items() if value}), notify)

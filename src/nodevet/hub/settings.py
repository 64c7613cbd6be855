"""The hub's configuration file."""

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nodevet.config import Document, decode, suggest
from nodevet.config.document import AGENT_TABLES
from nodevet.hub.options import HubOptions
from nodevet.notify.options import NotifyOptions

TABLES = ("hub", "notify", "fleet")
DATABASE = "NODEVET_HUB_DATABASE"  # keeps a password out of the file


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

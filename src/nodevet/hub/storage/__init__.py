"""The hub's database, and its copy of the present state. Several hubs share nothing but the database."""

from nodevet.hub.storage.database import Database
from nodevet.hub.storage.state import Changes, RecordTable, Transaction, View
from nodevet.hub.storage.store import HubStore

__all__ = ["Changes", "Database", "HubStore", "RecordTable", "Transaction", "View"]

"""All that hubs share goes through the database, and is changed in turns."""

from nodevet.hub.storage.database import Database
from nodevet.hub.storage.shelves import Changes, Shelf, Turn, View
from nodevet.hub.storage.store import HubStore

__all__ = ["Changes", "Database", "HubStore", "Shelf", "Turn", "View"]

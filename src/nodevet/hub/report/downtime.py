"""Records when nodes are out, and why."""

from nodevet.hub.storage import Transaction


def record_downtime(tx: Transaction) -> None:
    pass

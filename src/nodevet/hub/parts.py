"""Follows each GPU by its serial number from node to node."""

from nodevet.hub.storage import Transaction


def follow_parts(tx: Transaction) -> None:
    pass

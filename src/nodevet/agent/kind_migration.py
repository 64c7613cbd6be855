"""Lets each kind of check update what an earlier release stored for it."""

from collections.abc import Mapping

from nodevet.policy import CheckPolicy, Record


def migrate_by_kind(record: Record, checks: Mapping[str, CheckPolicy]) -> Record:
    """Passes the record through each kind that has a class method `migrate_record(record, checks)`.

    That method is called at every load, so it must leave a current record as it is.
    """
    for kind in dict.fromkeys(map(type, checks.values())):
        if hasattr(kind, "migrate_record"):
            record = kind.migrate_record(record, checks)
    return record

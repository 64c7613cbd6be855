"""Lets each kind of check update what an earlier release stored for it."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from nodevet.policy import CheckPolicy, Record


@runtime_checkable
class MigratingKind(Protocol):
    """A kind whose stored names or faults have changed between releases."""

    @classmethod
    def migrate_record(cls, record: Record, checks: Mapping[str, CheckPolicy]) -> Record:
        """The record in today's form. It is called at every load, so it must leave a current record as it is."""


def migrate_by_kind(record: Record, checks: Mapping[str, CheckPolicy]) -> Record:
    for check in {type(check): check for check in checks.values()}.values():
        if isinstance(check, MigratingKind):
            record = check.migrate_record(record, checks)
    return record

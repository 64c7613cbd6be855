import grp
from typing import Self

from nodevet.errors import BadInput


class Group(int):
    """A Unix group, given by name or number."""

    @classmethod
    def parse(cls, value: object) -> Self:
        try:
            return cls(str(value) if str(value).isdecimal() else grp.getgrnam(str(value)).gr_gid)
        except KeyError:
            raise BadInput(f"no group is named {value!r}") from None

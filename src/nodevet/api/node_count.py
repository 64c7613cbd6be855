"""A limit on how many nodes may do something at once."""

import re
from dataclasses import dataclass
from typing import Self

from nodevet.errors import BadInput


@dataclass(frozen=True)
class NodeCount:
    """A number of nodes, or a percentage of the fleet."""

    value: float
    percent: bool = False

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip()
        if re.fullmatch(r"\d{1,9}", text) and int(text):
            return cls(int(text))
        if (match := re.fullmatch(r"(\d{1,3}(?:\.\d{1,6})?)\s*%", text)) and 0 < float(match[1]) <= 1000:
            return cls(float(match[1]), percent=True)
        raise BadInput(f'{value!r} is not a number of nodes above 0, or a percentage such as "5%"')

    def of(self, fleet: int) -> int:
        """Returns the number for a fleet of this size: rounded down, but at least one."""
        return max(1, int(self.value * fleet / 100 if self.percent else self.value))


class NodeCountOrZero(NodeCount):
    """A `NodeCount` that may also be none at all."""

    @classmethod
    def parse(cls, value: object) -> Self:
        if re.fullmatch(r"0{1,3}|0{1,3}(\.0{1,6})?\s*%", str(value).strip()):
            return cls(0)
        try:
            return super().parse(value)
        except BadInput:
            raise BadInput(f'{value!r} is not a number of nodes, or a percentage such as "10%"') from None

    def of(self, fleet: int) -> int:
        return super().of(fleet) if self.value else 0

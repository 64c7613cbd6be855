"""A limit that is a size or a percentage."""

import re
from dataclasses import dataclass
from typing import Self

from nodevet.config.units import NUMBER, Size
from nodevet.errors import BadInput


@dataclass(frozen=True)
class Amount:
    """A quantity, or a percentage of some total."""

    value: float
    relative: bool = False

    @classmethod
    def percent(cls, value: float) -> Self:
        return cls(value, relative=True)

    @classmethod
    def parse(cls, value: object) -> Self:
        if match := re.fullmatch(rf"{NUMBER}\s*%", str(value).strip()):
            if float(match[1]) > 100:
                raise BadInput(f"{value!r} is more than 100%")
            return cls.percent(float(match[1]))
        try:
            return cls(Size.parse(value))
        except BadInput:
            raise BadInput(f'{value!r} is not an amount; write it like "5%" or "10GiB"') from None

    def of(self, total: int) -> int:
        return int(total * self.value / 100 if self.relative else self.value)

    def __str__(self) -> str:
        return f"{self.value:g}%" if self.relative else str(Size(self.value))

"""The types of the options that the checks of network links share."""

import re
from typing import ClassVar, Self

from nodevet.errors import BadInput


class Rate(float):
    """A link's rate in Gb/s."""

    bare_unit: ClassVar[str] = "g"

    @classmethod
    def parse(cls, value: object) -> Self:
        pattern = r"(\d{1,9}(?:\.\d{1,9})?)\s*(?:([mg])(?:b|bit|be|bps|(?:b|bit)/s(?:ec)?)?)?(?:\s*\(.*\))?"
        if not (match := re.fullmatch(pattern, str(value).lower())):
            raise BadInput(f'{value!r} is not a rate; write it like "100Gb/s"')
        return cls(float(match[1]) / (1000 if (match[2] or cls.bare_unit) == "m" else 1))

    def __str__(self) -> str:
        return f"{self:g} Gb/s" if self >= 1 else f"{self * 1000:g} Mb/s"


class Speed(Rate):
    """A rate for which a bare number means Mb/s, as in `ethtool`."""

    bare_unit = "m"


class DeviceName(str):
    """The name of one entry in a folder of sysfs."""

    @classmethod
    def parse(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(r"[^\s/*.][^\s/*]*", value):
            raise BadInput(f"{value!r} is not the name of one device")
        return cls(value)

"""Durations and sizes, as people write them."""

import re
from typing import Self

from nodevet.errors import BadInput

NUMBER = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_SECONDS = {
    name: seconds
    for names, seconds in [
        ("ms msec", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    ]
    for name in names.split()
}
_LONGEST = 3650 * 86400


class Duration(float):
    """A length of time in seconds, written like `1h30m`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip().lower()
        parts = re.findall(rf"{NUMBER}\s*([a-z]+)", text)
        if re.fullmatch(NUMBER, text):
            seconds = float(text)
        elif re.fullmatch(rf"(?:{NUMBER}\s*[a-z]+\s*)+", text) and all(unit in _SECONDS for _, unit in parts):
            seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        else:
            raise BadInput(f'{value!r} is not a duration; write it like "30s", "5m" or "1h30m"')
        if seconds > _LONGEST:
            raise BadInput(f"{value!r} is longer than the limit of ten years")
        return cls(seconds)

    def __str__(self) -> str:
        if self < 60:
            return f"{round(self, 3):g}s"
        left, parts = round(self), []
        for unit in "dhms":
            count, left = divmod(left, int(_SECONDS[unit]))
            parts.append(f"{count}{unit}" if count else "")
        return "".join([part for part in parts if part][:2])


class Size(int):
    """A number of bytes. `GB` is decimal; `GiB` and `G` are binary, as in `df -h`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        match = re.fullmatch(rf"{NUMBER}\s*(?:([kmgtp])(ib?|b)?|b)?", str(value).strip().lower())
        if not match:
            raise BadInput(f'{value!r} is not a size; write it like "512MiB" or "2TB"')
        power = " kmgtp".index(match[2] or " ")
        return cls(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)

    def __str__(self) -> str:
        power = min(max(self.bit_length() - 1, 0) // 10, 5)
        return f"{self / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"

"""Durations, sizes and times, as people write them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import Self

from nodevet.errors import BadInput

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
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
# Beyond these, a time overflows when it is converted to a local zone.
_EARLIEST, _LATEST = datetime(1, 1, 3, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


class Duration(float):
    """A length of time in seconds, written like `1h30m`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        text = str(value).strip().lower()
        parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", text)
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]+\s*)+", text) and all(unit in _SECONDS for _, unit in parts):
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
        match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgtp])(ib?|b)?|b)?", str(value).strip().lower())
        if not match:
            raise BadInput(f'{value!r} is not a size; write it like "512MiB" or "2TB"')
        power = " kmgtp".index(match[2] or " ")
        return cls(float(match[1]) * (1000 if match[3] == "b" else 1024) ** power)

    def __str__(self) -> str:
        power = min(max(self.bit_length() - 1, 0) // 10, 5)
        return f"{self / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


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
        if match := re.fullmatch(rf"{_NUMBER}\s*%", str(value).strip()):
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


def parse_time(text: str, now: datetime, *, ahead: bool = False) -> datetime:
    """Parses a time. A duration counts back from `now`, or forward with `ahead`. A time with no zone is local."""
    word = " ".join(text.lower().split())
    today = now.astimezone().date()
    days = {"yesterday": -1, "today": 0, "tomorrow": 1}
    try:
        if word == "now":
            moment = now
        elif word in days:
            moment = datetime.combine(today + timedelta(days[word]), time())
        elif re.fullmatch(r"(@\d+|0|\d{9,11})(\.\d+)?", word):
            moment = datetime.fromtimestamp(float(word.lstrip("@")), UTC)
        elif match := re.fullmatch(r"(\d?\d):(\d\d)(?::(\d\d))?", word):
            moment = datetime.combine(today, time(int(match[1]), int(match[2]), int(match[3] or 0)))
        elif re.match(r"\d{4}-\d\d-\d\d", word):
            word = re.sub(r" ?(utc|gmt)$", "z", re.sub(r" (\d:)", r" 0\1", word))
            moment = datetime.fromisoformat(re.sub(r" (?=[+-]\d)", "", word).upper())
        elif re.fullmatch(r"[\d.]*", word):
            raise ValueError  # 30 could be seconds, minutes or a day of the month
        else:
            span = timedelta(seconds=Duration.parse(word.removesuffix(" ago").removeprefix("-")))
            moment = now + span if ahead and not word.endswith("ago") else now - span
        return min(max(moment.astimezone(UTC), _EARLIEST), _LATEST)
    except (ValueError, OverflowError, OSError):
        raise BadInput(
            f"{text!r} is not a time; write it like 2h, '2026-03-02 11:00', 2026-03-02T11:00:00Z or as epoch seconds"
        ) from None

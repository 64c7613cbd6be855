"""Times, as people write them."""

import re
from datetime import UTC, datetime, time, timedelta

from nodevet.config.units import Duration
from nodevet.errors import BadInput

# Beyond these, a time overflows when it is converted to a local zone.
_EARLIEST, _LATEST = datetime(1, 1, 3, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)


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

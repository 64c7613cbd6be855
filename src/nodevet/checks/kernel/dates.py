"""Parses the dates that dmesg, journalctl and syslog print."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo

# A log that was written in a zone east of ours is not last year's.
_AHEAD = timedelta(days=1)
_SPELLINGS = (
    "jan ene gen sty янв",
    "feb fév fev lut фев",
    "mar mär mrz mrt мар",
    "apr avr abr kwi апр",
    "may mai mag mei maj мая май",
    "jun juin giu cze июн",
    "jul juil lug lip июл",
    "aug aoû ago sie авг",
    "sep set wrz сен",
    "oct okt ott out paź окт",
    "nov lis ноя",
    "dec dez déc dic gru дек",
)
_MONTHS = {name: number for number, names in enumerate(_SPELLINGS, 1) for name in names.split()}
# Only the names that mean one thing: CST and IST are read as local time.
_ZONES = {"UTC": 0, "GMT": 0, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}
_ZONES |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ISO = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?) ?(Z$|[+-][\d:]+)?(\w*)")
_WORDY = re.compile(r"(?:([^\W\d]+)\.?|(\d+)[月월]) *(\d+) +(?:(\d{4}) )?(\d+):(\d+)(?::(\d+)(\.\d+)?)?(?: (\d{4}))?")


def parse_date(text: str) -> datetime | None:
    """Parses a date, if it is valid. With no zone it is local time, and with no year the latest that is past."""
    try:
        if match := _ISO.search(text):
            time = datetime.fromisoformat(match[1] + (match[2] or ""))
            return (time if time.tzinfo else time.replace(tzinfo=_zone(match[3]))).astimezone(UTC)
        if match := _WORDY.search(text):
            return _wordy(match)
        return datetime.fromtimestamp(float(text), UTC)
    except (ValueError, OverflowError, OSError):
        return None


def _zone(name: str) -> tzinfo | None:
    return timezone(timedelta(hours=_ZONES[name])) if name in _ZONES else None


def _wordy(match: re.Match[str]) -> datetime | None:
    name, number, day, year_before, hour, minute, second, fraction, year_after = match.groups("")
    month = int(number) if number else _MONTHS.get(name[:4].lower()) or _MONTHS.get(name[:3].lower(), 0)
    rest = month, int(day), int(hour), int(minute), int(second or 0), round(float(fraction[:7] or 0) * 1e6)
    if given := year_before or year_after:
        return datetime(int(given), *rest).astimezone(UTC)
    latest = datetime.now() + _AHEAD
    for year in range(latest.year, latest.year - 9, -1):
        try:
            time = datetime(year, *rest)
        except ValueError:  # 29 February
            continue
        if time <= latest:
            return time.astimezone(UTC)
    return None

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
_ISO = re.compile(r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?) ?(?:(?:GMT|UTC)(?=[+-]))?(Z$|[+-][\d:]+)?(\w*)")
_WORDY = re.compile(r"(?:([^\W\d]+)\.?|(\d+)[月월]) *(\d+) +(?:(\d{4}) )?(\d+):(\d+)(?::(\d+)(\.\d+)?)?(?: (\d{4}))?")
# How spreadsheets and log stores write a table's dates. 02/03/2026 may be either of two days, so it is not among them.
_CLOCK = r"[ ,@]+(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)\s?(?P<half>[AaPp][Mm]\b)?(?P<zone>.*)"
_TABLE_DAYS = (
    r"(?P<year>\d{4})[/.](?P<month>\d\d?)[/.](?P<day>\d\d?)",
    r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})",
    r"(?P<day>\d\d?)[ /-](?P<month>[^\W\d]+)\.?[ /-](?P<year>\d{4})",
    r"(?P<month>[^\W\d]+)\.? (?P<day>\d\d?), (?P<year>\d{4})",
)


def parse_date(text: str) -> datetime | None:
    """Parses a date, if it is valid. With no zone it is local time, and with no year the latest that is past."""
    try:
        if match := _ISO.search(text) or _ISO.search(_table_date_as_iso(text)):
            time = datetime.fromisoformat(match[1] + (match[2] or ""))
            return (time if time.tzinfo else time.replace(tzinfo=_zone(match[3]))).astimezone(UTC)
        if match := _WORDY.search(text):
            return _wordy(match)
        return datetime.fromtimestamp(float(text), UTC)
    except (ValueError, OverflowError, OSError):
        return None


def _table_date_as_iso(text: str) -> str:
    """The date in ISO form, or "" if it has none of the forms that tables use."""
    for day in _TABLE_DAYS:
        if match := re.fullmatch(day + _CLOCK, text.strip()):
            hour, half = int(match["hour"]), (match["half"] or "").lower()
            hour = hour % 12 + 12 * (half == "pm") if half else hour
            date = f"{match['year']}-{_month(match['month']):02}-{match['day']:0>2}"
            return f"{date} {hour:02}{match['rest']}{':00' * (len(match['rest']) == 3)}{match['zone']}"
    return ""


def _month(text: str) -> int:
    """The number of a month that is given by its number or its name, or 0."""
    return int(text) if text.isdecimal() else _MONTHS.get(text[:4].lower()) or _MONTHS.get(text[:3].lower(), 0)


def _zone(name: str) -> tzinfo | None:
    return timezone(timedelta(hours=_ZONES[name])) if name in _ZONES else None


def _wordy(match: re.Match[str]) -> datetime | None:
    name, number, day, year_before, hour, minute, second, fraction, year_after = match.groups("")
    month = _month(number or name)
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

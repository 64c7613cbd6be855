"""What has been announced, which notifications wait, and how far each target has got. It holds no secret."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from nodevet.notify.notice import Notice, compose
from nodevet.notify.options import NotifyOptions
from nodevet.notify.sending import NotifySetup
from nodevet.notify.topics import OpenTopics, Topic, compare
from nodevet.runtime.backoff import backoff

MAX_WAITING = 100
LONGEST_PAUSE = 300.0  # seconds between tries
SLACK = 5.0  # seconds that a sender has beyond its timeout, before another takes over


class Progress(Struct, frozen=True):
    """How far one target has got. Notifications are numbered, and it gets them in order."""

    done: int = 0
    not_before: datetime | None = None  # a pause after a failure, or a sender's claim
    failures: int = 0  # in a row
    dropped: int = 0


@dataclass
class Outbox:
    told: MutableMapping[str, Topic]
    notices: MutableMapping[str, Notice]  # by number; the latest always stays
    progress: MutableMapping[str, Progress]  # by target

    def post(self, open_topics: OpenTopics, source: str, setup: NotifySetup, now: datetime) -> None:
        last = last_number(self.notices)
        if last and 0 <= (now - self.notices[str(last)].time).total_seconds() < setup.options.group_for * 0.9:
            return  # another hub has just closed this window
        topics, changes = compare(dict(self.told), open_topics)
        for key in self.told.keys() - topics.keys():
            del self.told[key]
        self.told.update(topics)
        if not changes:
            return
        self.notices[str(last + 1)] = compose(source, now, changes)
        for target in setup.targets:
            self.progress.setdefault(target.name, Progress(done=last))
        needless = max(min(each.done for each in self.progress.values()), last + 1 - MAX_WAITING)
        for number in [number for number in self.notices if int(number) <= min(needless, last)]:
            del self.notices[number]

    def claim(self, target: str, options: NotifyOptions, now: datetime) -> tuple[int, Notice] | None:
        """Returns a target's next notification, if one is due. Nobody else tries it until the timeout has passed."""
        if seconds_until_due(self.progress.get(target), self.notices, options, now) != 0:
            return None
        old, oldest = self.progress[target], now - timedelta(seconds=options.retry_for)
        fresh = [int(number) for number, notice in self.notices.items() if notice.time >= oldest]
        number = min((each for each in fresh if each > old.done), default=0)
        done = number - 1 if number else last_number(self.notices)
        until = now + timedelta(seconds=options.timeout + SLACK) if number else None
        self.progress[target] = replace(old, done=done, not_before=until, dropped=old.dropped + done - old.done)
        return (number, self.notices[str(number)]) if number else None

    def mark_done(self, target: str, number: int, *, dropped: bool = False) -> None:
        if (old := self.progress.get(target)) and old.done < number:
            self.progress[target] = Progress(done=number, dropped=old.dropped + dropped)

    def postpone(self, target: str, options: NotifyOptions, now: datetime) -> None:
        if old := self.progress.get(target):
            seconds = backoff(old.failures, options.retry_after, max(LONGEST_PAUSE, options.retry_after))
            self.progress[target] = replace(old, not_before=now + timedelta(seconds=seconds), failures=old.failures + 1)


def last_number(notices: Mapping[str, Notice]) -> int:
    return max(map(int, notices), default=0)


def seconds_until_due(
    progress: Progress | None, notices: Mapping[str, Notice], options: NotifyOptions, now: datetime
) -> float | None:
    """Seconds until a target's next try, or None if nothing waits."""
    if not progress or progress.done >= last_number(notices):
        return None
    seconds = (progress.not_before - now).total_seconds() if progress.not_before else 0
    # A longer one than we ever set means that the clock went back.
    return seconds if 0 < seconds <= max(LONGEST_PAUSE, options.retry_after, options.timeout + SLACK) else 0

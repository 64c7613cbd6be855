"""The `[notify]` table. Its URLs are secrets: no error quotes one, and a target goes by a name such as `slack-1`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from msgspec import Struct

from nodevet.config import Duration, OptionError
from nodevet.errors import BadInput
from nodevet.runtime.text import decode_text

MAX_TARGETS = 16
MAX_FILE = 64 * 1024
_URL = re.compile(r"([A-Za-z][A-Za-z0-9]{0,19})://[^\x00-\x1f]*")


@dataclass(frozen=True)
class Urls:
    """One URL or a list. Not a tuple, which would be split at a URL's own commas."""

    each: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, value: object) -> Self:
        urls = [str(url).strip() for url in (value if isinstance(value, list) else [value])]
        for number, url in enumerate(urls, 1):
            if not _URL.fullmatch(url):
                raise BadInput(f"entry {number} is not a URL such as https://host/path or slack://a/b/c")
        return cls(tuple(urls))


@dataclass(frozen=True)
class Target:
    name: str
    origin: str  # the key or the file that gave it, and its place there
    webhook: bool
    url: str = field(repr=False)
    token: str = field(default="", repr=False)


class NotifyOptions(Struct, frozen=True, kw_only=True):
    urls: Urls = Urls()
    urls_file: Path | None = None
    webhook: Urls = Urls()
    webhook_file: Path | None = None
    webhook_token_file: Path | None = None
    group_for: Duration = Duration(30)
    timeout: Duration = Duration(30)
    retry_after: Duration = Duration(5)
    retry_for: Duration = Duration(86400)

    def __post_init__(self) -> None:
        if not (self.urls.each or self.urls_file or self.webhook.each or self.webhook_file):
            raise OptionError("urls", "name a target, with urls, urls_file, webhook or webhook_file")
        for key in ("group_for", "timeout", "retry_after", "retry_for"):
            if getattr(self, key) < 0.05:
                raise OptionError(key, "must be at least 0.05s")

    def targets(self) -> tuple[Target, ...]:
        """Returns the targets. It reads the files, which perhaps only the service itself may do."""
        targets, seen, token = [], Counter[str](), self._token()
        for key, urls, file in (("urls", self.urls, self.urls_file), ("webhook", self.webhook, self.webhook_file)):
            given = {f"notify.{key}, entry {number}": url for number, url in enumerate(urls.each, 1)}
            for origin, url in (given | _lines(file)).items():
                if not (match := _URL.fullmatch(url)):
                    raise BadInput(f"{origin}: not a URL; write one on each line")
                kind = "webhook" if (webhook := key == "webhook") else match[1].lower()
                seen[kind] += 1
                targets.append(Target(f"{kind}-{seen[kind]}", origin, webhook, url, token if webhook else ""))
        if len(targets) > MAX_TARGETS:
            raise BadInput(f"[notify] has more than the limit of {MAX_TARGETS} targets")
        return tuple(targets)

    def _token(self) -> str:
        token = " ".join(_lines(self.webhook_token_file).values())
        if not re.fullmatch(r"[!-~]*", token):
            raise BadInput(f"{self.webhook_token_file} does not hold one token")
        return token


def _lines(file: Path | None) -> dict[str, str]:
    if not file:
        return {}
    if re.search(r"\w:/", str(file)):
        raise BadInput("a key of [notify] that ends in _file takes a file's path, not a URL")
    try:
        with file.open("rb") as opened:
            data = opened.read(MAX_FILE + 1)
    except OSError as error:
        raise BadInput(f"cannot read {file}, which [notify] names: {error.strerror}") from None
    if len(data) > MAX_FILE:
        raise BadInput(f"{file} is larger than the limit of 64 KiB")
    text = decode_text(data, "replace")
    lines = {f"{file}, line {number}": line.strip() for number, line in enumerate(text.splitlines(), 1)}
    if not (lines := {origin: line for origin, line in lines.items() if line and not line.startswith("#")}):
        raise BadInput(f"{file}, which [notify] names, is empty")
    return lines

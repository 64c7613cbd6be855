"""The configuration files, merged, with each key's origin kept for error messages."""

import codecs
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any, Self

from nodevet.config.trust import distrust
from nodevet.errors import BadInput

DEFAULT_FILE = Path("/etc/nodevet/nodevet.toml")
MAX_BYTES = 1 << 20


class Table:
    """One TOML table. Keys that differ only in letter case, or in `-` for `_`, are the same key."""

    def __init__(self, name: str = "", file: Path | None = None) -> None:
        self.name = name
        self.file = file
        self.values: dict[str, Any] = {}
        self.origins: dict[str, Path | None] = {}

    def merge(self, values: dict[str, Any], file: Path | None) -> None:
        for key, value in values.items():
            self.origins[key] = file
            if isinstance(value, dict):
                if not isinstance(self.values.get(key), Table):
                    self.values[key] = Table(self.dotted(key))
                self.values[key].file = file
                self.values[key].merge(value, file)
            else:
                self.values[key] = value

    def dotted(self, key: str) -> str:
        return ".".join(filter(None, (self.name, key)))

    def error(self, key: str, problem: str) -> BadInput:
        file = self.origins.get(key) or self.file or "the default configuration"
        return BadInput(f"{file}: {self.dotted(key)}: {problem}")

    def find(self, name: str) -> str | None:
        """The key that spells `name`; the last, if several do."""
        return next((key for key in reversed(self.values) if normal(key) == name), None)

    def table(self, key: str) -> "Table":
        value = self.values.get(key, Table(self.dotted(key), self.file))
        if not isinstance(value, Table):
            raise self.error(key, f"must be a table, written [{self.dotted(key)}]")
        return value

    def plain(self) -> dict[str, Any]:
        return {key: value.plain() if isinstance(value, Table) else value for key, value in self.values.items()}

    def strangers(self, known: Collection[str]) -> list[str]:
        return [key for key in self.values if normal(key) not in known]


class Document(Table):
    """A main file and the `conf.d/*.toml` beside it. Later files win, key by key."""

    def __init__(self) -> None:
        super().__init__()
        self.files: list[Path] = []

    @classmethod
    def load(cls, file: Path | None, *, trusted: bool = True) -> Self:
        """With `trusted`, root refuses files that another user can write: they name commands to run."""
        main = (file or DEFAULT_FILE).absolute()
        document, folder = cls(), main.parent / "conf.d"
        try:
            extras = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
            document.files = [main] if file or os.path.lexists(main) else []
            document.files += [folder / name for name in extras if name.lower().endswith(".toml") and name[0] != "."]
            for path in document.files:
                if trusted and os.geteuid() == 0 and (why := distrust(str(path))):
                    raise BadInput(f"{path}: root refuses this configuration: {why}")
                document.merge({normal(key): value for key, value in read_toml(path).items()}, path)
        except OSError as error:
            raise BadInput(f"{error.filename or main}: cannot read the configuration: {error.strerror}") from None
        return document


def normal(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path}: larger than the limit of 1 MiB")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    try:
        # A no-break space comes with text that was copied from a web page.
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " "))
    except (ValueError, RecursionError) as error:
        hint = '; text, sizes and durations need straight quotes, as in "30s"' if "olumn" in str(error) else ""
        raise BadInput(f"{path}: not valid TOML: {error}{hint if 'twice' not in str(error) else ''}") from None

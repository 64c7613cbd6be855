"""The configuration files, merged, with each key's origin kept for error messages."""

import contextlib
import os
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Self

from nodevet.config import files
from nodevet.config.trust import find_trust_problem
from nodevet.errors import BadInput

AGENT_TABLES = ("agent", "checks", "tls", "metrics", "repair", "tests", "fleet", "notify")
DEFAULT_FILE = Path("/etc/nodevet/nodevet.toml")


class Table:
    """One TOML table. Keys that differ only in letter case, or in `-` for `_`, are the same key."""

    def __init__(self, name: str = "", file: Path | None = None) -> None:
        self.name = name
        self.file = file
        self.values: dict[str, Any] = {}
        self.origins: dict[str, Path | None] = {}
        self.layers: list[tuple[dict[str, Any], Path | None]] = []  # what each file said, in order

    def merge(self, values: dict[str, Any], file: Path | None) -> None:
        self.layers.append((values, file))
        for key, value in values.items():
            self.origins[key] = file
            if isinstance(value, dict):
                if not isinstance(self.values.get(key), Table):
                    self.values[key] = Table(self.dotted(key))
                self.values[key].file = file
                self.values[key].merge(value, file)
            else:
                self.values.pop(key, None)  # so that `find` takes it for the last spelling
                self.values[key] = value

    def dotted(self, key: str) -> str:
        return ".".join(filter(None, (self.name, key)))

    def error(self, key: str, problem: str) -> BadInput:
        file = self.origins.get(key) or self.file or "the default configuration"
        return BadInput(f"{file}: {self.dotted(key)}: {problem}")

    def find(self, name: str) -> str | None:
        """The key that spells `name`; the last, if several do."""
        return next((key for key in reversed(self.values) if normalize_key(key) == name), None)

    def table(self, key: str) -> "Table":
        value = self.values.get(key, Table(self.dotted(key), self.file))
        if not isinstance(value, Table):
            raise self.error(key, f"must be a table, written [{self.dotted(key)}]")
        return value

    def plain(self) -> dict[str, Any]:
        return {key: value.plain() if isinstance(value, Table) else value for key, value in self.values.items()}

    def unknown_keys(self, known: Collection[str]) -> list[str]:
        return [key for key in self.values if normalize_key(key) not in known]


class Document(Table):
    """A main file and the `conf.d/*.toml` beside it. Later files win, key by key."""

    def __init__(self) -> None:
        super().__init__()
        self.files: list[Path] = []

    @classmethod
    def load(cls, file: Path | None, *, trusted: bool = True) -> Self:
        """Reads the files. With `trusted`, root refuses those that another user can write: they name commands."""
        document = cls()
        try:
            document.files = _paths(file)
            for path in document.files:
                if why := _find_refusal(path, trusted):
                    raise BadInput(f"{path}: root refuses this configuration: {why}")
                for key, value in read_toml(path).items():
                    document.merge({normalize_key(key): value}, path)
        except OSError as error:
            unreadable = error.filename or (file or DEFAULT_FILE).absolute()
            raise BadInput(f"{unreadable}: cannot read the configuration: {error.strerror}") from None
        return document

    @classmethod
    def load_valid_lines(cls, file: Path | None, *, trusted: bool = False) -> Self:
        """The one-line keys that can be read in files with a mistake. It serves only to find the agent."""
        document, paths = cls(), []
        with contextlib.suppress(OSError):
            paths = _paths(file)
        for path in paths:
            with contextlib.suppress(OSError, BadInput):
                for key, value in () if _find_refusal(path, trusted) else _valid_lines(_read_text(path)):
                    document.merge({normalize_key(key): value}, path)
        return document


def _paths(file: Path | None) -> list[Path]:
    main = (file or DEFAULT_FILE).absolute()
    folder = main.parent / "conf.d"
    extras = [folder / name for name in files.names_in(folder) if name.lower().endswith(".toml") and name[0] != "."]
    return [main, *extras] if file or files.exists(main) else extras


def _find_refusal(path: Path, trusted: bool) -> str | None:
    return find_trust_problem(str(path)) if trusted and os.geteuid() == 0 else None


def _valid_lines(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line that is valid on its own, as a table under its heading."""
    heading = ""
    for line in text.splitlines():
        if line.lstrip().startswith("["):
            heading = f"[{line.partition(']')[0].strip().lstrip('[')}]"
            continue
        with contextlib.suppress(ValueError, RecursionError):
            yield from (item for item in tomllib.loads(f"{heading}\n{line}").items() if isinstance(item[1], dict))


def normalize_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def read_toml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = '; text, sizes and durations need straight quotes, as in "30s"' if "olumn" in str(error) else ""
        raise BadInput(f"{path}: not valid TOML: {error}{hint if 'twice' not in str(error) else ''}") from None


def _read_text(path: Path) -> str:
    try:
        return files.read_text(path).replace("\xa0", " ")  # a no-break space comes with text from a web page
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None

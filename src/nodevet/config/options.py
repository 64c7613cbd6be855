"""Turns a table into a typed struct, with errors that name the file, the key and the nearest spelling."""

import os
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from nodevet.config.document import Table, normalize_key
from nodevet.errors import BadInput

Options = TypeVar("Options", bound=msgspec.Struct)


class OptionError(BadInput):
    """Raised by a struct's `__post_init__` to blame one of its keys."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def suggest(word: str, choices: Iterable[str]) -> str:
    import difflib  # only for a mistake, so the idle agent goes without it

    choices = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.55):
        return f"did you mean {close[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none"


def decode(table: Table, into: type[Options], *, ignore: Iterable[str] = ()) -> Options:
    """Builds the struct. A type with a `parse` class method reads its own values; a `Path` starts at its file."""
    fields = {field.name: field for field in msgspec.structs.fields(into)}
    known = {*fields, *ignore}
    for unknown in table.unknown_keys(known):
        raise table.error(unknown, f"unknown key; {suggest(unknown, known)}")
    values = {}
    for name, field in fields.items():
        if (key := table.find(name)) is not None:
            try:
                values[name] = _convert(table.values[key], field.type, table.origins[key])
            except (msgspec.ValidationError, BadInput) as error:
                raise table.error(key, str(error)) from None
        elif field.required:
            raise table.error(name, "this key is required")
    try:
        return into(**values)
    except ValueError as error:
        raise table.error(error.key if isinstance(error, OptionError) else "", str(error)) from None


def _convert(value: Any, wanted: Any, file: Path | None) -> Any:
    if type(None) in get_args(wanted):  # TOML has no null
        wanted = get_args(wanted)[0]
    if isinstance(value, Table):
        value = value.plain()
    if isinstance(value, str):
        value = value.strip()
    if "\\x00" in repr(value).replace("\\\\", ""):
        raise BadInput("must not hold a NUL character")
    if hasattr(wanted, "parse"):
        return wanted.parse(value)
    if wanted is Path:
        path = os.path.expanduser(msgspec.convert(value, str))
        return Path(os.path.normpath(file.parent / path if file else path))
    if isinstance(wanted, type) and issubclass(wanted, Enum):
        choices = [choice.value for choice in wanted]
        if normalize_key(str(value)) not in choices:
            raise BadInput(f"unknown value {value!r}; {suggest(str(value), choices)}")
        return wanted(normalize_key(value))
    if get_origin(wanted) is tuple:  # one word or a comma-separated string will do for a list
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, list) else [value]
        return tuple(_convert(item, get_args(wanted)[0], file) for item in items)
    return msgspec.convert(value, wanted, strict=False)

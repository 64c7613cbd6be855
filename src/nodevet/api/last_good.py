"""The agent's private copy of its last good configuration, for when the files have a mistake.

The copy is in `state_dir`. As the broken file may be the only one that names that folder, a link in the default
`state_dir` leads to it.
"""

import contextlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from nodevet.api import gate
from nodevet.config import Document
from nodevet.config.document import DEFAULT_FILE
from nodevet.config.files import Contents, recording
from nodevet.config.trust import find_trust_problem
from nodevet.errors import BadInput
from nodevet.runtime.digest import sha256_hex
from nodevet.runtime.files import write_atomically


class _Copy(msgspec.Struct):
    config: str
    versions: list[dict[str, str]]  # the newest first; each has the text of every file, by path


def default_state_dir() -> Path:
    return Path(gate.user_folder() if os.geteuid() else "/var/lib/nodevet")


def find(config: Path | None, state_dir: Path | None = None) -> list[Contents]:
    """The saved versions of this configuration, the newest first. With a `state_dir`, it looks only there."""
    for path in [state_dir / _name(config)] if state_dir else _places(config):
        with contextlib.suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
            copy = msgspec.convert(json.loads(_read_own(path)), _Copy)
            if copy.config == _main_file(config):
                return [{name: os.fsencode(text) for name, text in each.items()} for each in copy.versions]
    return []


def documents(config: Path | None) -> list[Document]:
    """The TOML of each saved version, the newest first."""
    found = []
    for copy in find(config):
        with contextlib.suppress(BadInput), recording(copy):
            found.append(Document.load(config))
    return found


def document_for_client(config: Path | None, *tables: str) -> Document:
    """Loads the configuration for a client that needs only `tables`.

    If the files have a mistake, it takes the saved copy or the lines that are still valid, if they have such a table.
    """
    try:
        return Document.load(config, trusted=False)
    except BadInput:
        for document in (*documents(config), Document.load_valid_lines(config)):
            if any(table in document.values for table in tables):
                return document
        raise


def save(config: Path | None, state_dir: Path, versions: Sequence[Contents]) -> None:
    """Saves these versions of the configuration. It blocks, and raises `OSError`."""
    path = state_dir.absolute() / _name(config)
    if find(config, state_dir) != list(versions):
        texts = [{name: os.fsdecode(data) for name, data in each.items()} for each in versions]
        write_atomically(path, json.dumps(msgspec.to_builtins(_Copy(_main_file(config), texts)), indent=1).encode())
    with contextlib.suppress(OSError):  # without the link, `_places` still tries what the broken file says
        _link_to(path)


def _link_to(path: Path) -> None:
    home = default_state_dir()
    home.mkdir(0o700, exist_ok=True)
    if os.geteuid() and not gate.is_private(str(home)):
        return
    link = (home / path.name).with_suffix(".link")
    if not link.is_symlink() or link.readlink() != path:
        link.unlink(missing_ok=True)
        link.symlink_to(path)
    for other in home.glob("last-good-*.link"):
        if not other.exists():
            other.unlink(missing_ok=True)


def _places(config: Path | None) -> Iterator[Path]:
    name, home = _name(config), default_state_dir()
    if not os.geteuid() or gate.is_private(str(home)):
        yield (home / name).with_suffix(".link")
    agent = Document.load_valid_lines(config).table("agent")
    if (key := agent.find("state_dir")) and (file := agent.origins[key]):
        yield file.parent / os.path.expanduser(str(agent.values[key]).replace("\0", "").strip()) / name
    yield home / name


def _read_own(path: Path) -> bytes:
    """Reads a file that nobody else can have written. The copy names commands to run."""
    if os.geteuid() == 0 and (why := find_trust_problem(str(path))):
        raise PermissionError(why)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        info = os.fstat(file.fileno())
        if info.st_uid != os.geteuid() or info.st_mode & 0o022 or not stat.S_ISREG(info.st_mode):
            raise PermissionError(f"{path} is not this user's alone")
        return file.read()


def _main_file(config: Path | None) -> str:
    return os.path.abspath(config or DEFAULT_FILE)  # links stay: a push may point one at a new release


def _name(config: Path | None) -> str:
    return f"last-good-{sha256_hex(os.fsencode(_main_file(config)))[:16]}.json"

"""Small files that must be whole after a crash."""

import os
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Only this user may read it. It blocks, and there must be one writer at a time."""
    draft = path.with_name(f".{path.name}.new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)

"""Makes the folders for sockets and state, and keeps a user's own folder in /tmp private."""

import contextlib
from pathlib import Path

from nodevet.api import gate
from nodevet.errors import BadInput


def make_folder(folder: Path, mode: int) -> None:
    private = str(folder) == gate.user_folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o700 if private else mode)  # whatever the umask
    if private and not gate.is_private(str(folder)):
        raise BadInput(f"{folder} is not this user's alone; remove it, or set agent.endpoint and agent.state_dir")

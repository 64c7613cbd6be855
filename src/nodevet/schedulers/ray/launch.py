"""What to run for one worker: the user's `ray start`, with the node's labels and its good GPUs."""

import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nodevet.errors import BadInput

LABELS, RESOURCES = "RAY_OVERRIDE_LABELS", "RAY_OVERRIDE_RESOURCES"


@dataclass(frozen=True)
class RayCommand:
    python: str
    ray: str
    args: tuple[str, ...]

    @classmethod
    def parse(cls, args: Sequence[str]) -> Self:
        """Reads the options of `ray start`, or that whole command."""
        whole = [*args[1:2]] == ["start"] and not args[0].startswith("-")
        program, args = (args[0], args[2:]) if whole else ("ray", args)
        if "--head" in args:
            raise BadInput("this supervises a worker; start the head with `ray start --head` itself")
        if _value(args, "--address") is None:
            raise BadInput("say where the head is, as in: nodevet ray worker -- --address=head:6379")
        if not (ray := shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))):
            raise BadInput(f"{program} was not found; put it on the PATH, or write -- /path/to/ray start ...")
        return cls(_interpreter(ray), ray, tuple(arg for arg in args if arg != "--block"))

    def argv(self, gpus: Sequence[str] | None) -> list[str]:
        """The command line. `gpus` are those left, if some are out; of an option given twice, Ray takes the last."""
        asked = _value(self.args, "--num-gpus") or ""
        count = [] if gpus is None else [f"--num-gpus={min(len(gpus), int(asked)) if asked.isdecimal() else len(gpus)}"]
        return [self.ray, "start", "--block", *self.args, *count]

    def environment(
        self, labels: Mapping[str, str], gpus: Sequence[str] | None, more: Mapping[str, str]
    ) -> dict[str, str]:
        """The worker's environment. Labels from the user or the autoscaler come before the node's."""
        env, theirs = {**os.environ, **more}, _value(self.args, "--labels") or ""
        ours = {key: value for key, value in labels.items() if not re.search(rf'{re.escape(key)}"?\s*[=:]', theirs)}
        try:
            env[LABELS] = json.dumps(
                ours | json.loads(os.environ.get(LABELS) or "{}") | json.loads(more.get(LABELS, "{}"))
            )
        except (ValueError, TypeError):
            raise BadInput(f"${LABELS} is not a JSON object") from None
        return env if gpus is None else env | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}


def _value(args: Sequence[str], option: str) -> str | None:
    found = None
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        name, equals, value = arg.partition("=")
        found = (value if equals else following) if name == option else found
    return found


def _interpreter(script: str) -> str:
    """The Python of this `ray` program. Ray's private calls need the very Ray that the worker runs."""
    with open(script, "rb") as file:
        first = os.fsdecode(file.readline(4096)).removeprefix("#!").split()
    named = [word for word in first[:2] if os.path.basename(word).startswith("python")]
    for candidate in (*named, str(Path(script).resolve().with_name("python")), "python3"):
        if found := shutil.which(candidate):
            return found
    return sys.executable

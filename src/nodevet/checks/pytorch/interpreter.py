"""Finds the site's Python that has PyTorch, and runs a probe's source under it."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from nodevet.checks.pytorch.options import PyTorchOptions
from nodevet.host import Host, Hung, Unreadable, file_probes
from nodevet.host.commands import MAX_OUTPUT, Completed
from nodevet.model import one_line

NOT_FOUND = "no Python with PyTorch was found; install it, or set `python` in [checks.pytorch]"
LOOKUP_TIMEOUT = 30.0  # seconds for an interpreter to start, which may be on a cold network file system
_MARK = "nodevet-torch "
# Any Python 3 can run this. It reads torch/version.py, as importing torch takes seconds.
_LOOKUP = f"""\
import importlib.util, json, os, runpy, sys
spec = importlib.util.find_spec("torch")
origin = spec and spec.origin or ""
file = os.path.join(os.path.dirname(origin), "version.py")
facts = runpy.run_path(file) if origin and os.path.isfile(file) else dict()
platform = "rocm" if facts.get("hip") else "cuda" if facts.get("cuda") else "cpu" if facts else ""
found = dict(origin=origin, version=facts.get("__version__", ""), platform=platform, python=sys.version_info[:2])
print("\\n{_MARK}" + json.dumps(found))
"""


class TorchBuild(Struct, frozen=True):
    """The PyTorch that an interpreter would import."""

    origin: str = ""  # its `__init__.py`; empty if there is none
    version: str = ""
    platform: str = ""  # `cuda`, `rocm` or `cpu`; empty if it doesn't say
    python: tuple[int, int] = (0, 0)


class Interpreter(Struct, frozen=True):
    """A Python of the site's, and how to start it."""

    path: str
    user: str = ""
    env: Mapping[str, str] = {}
    torch: TorchBuild = TorchBuild()

    async def run(
        self,
        host: Host,
        source: str,
        arguments: Sequence[str] = (),
        env: Mapping[str, str] = {},
        subject: str = "pytorch",
        keep: int = MAX_OUTPUT,
    ) -> Completed:
        """Runs source text as `host.run` runs a program."""
        return await host.run(*self.command(source, arguments, env), subject, keep=keep)

    def command(
        self, source: str, arguments: Sequence[str] = (), env: Mapping[str, str] = {}
    ) -> tuple[list[str], dict[str, str]]:
        """The command line that runs source text, and the variables to add. The option `env` overrides those given.

        The text goes on the command line, so that the user needs none of our files. Linux allows it 128 KiB.
        """
        added, argv = {**env, **self.env}, [self.path, "-B", "-c", source, *arguments]
        if self.user:
            as_user = str(Path(__file__).with_name("as_user.py"))
            argv = [sys.executable, "-I", "-S", as_user, self.user, ",".join(added), *argv]
        return argv, added


class _Refused(Unreadable):
    """Root must not run an interpreter."""

    def __init__(self, path: str, why: str) -> None:
        super().__init__(f"root refuses to run {path}: {why}, or set `user` to run it as another user")


class _NoSuchUser(Unreadable):
    """The option `user` names nobody."""


async def find_interpreter(check: PyTorchOptions, host: Host) -> Interpreter | None:
    """The configured interpreter, or else the first that has PyTorch.

    Raises `Unreadable` if the configured one is of no use, or if root refuses the only one that has PyTorch.
    """
    search = check.env.get("PATH", "")
    if check.python:
        if not (path := await host.which(check.python, search)):
            raise Unreadable(f"cannot run {check.python}: no such program")
        return await _examine(check, host, path)
    variables = {**os.environ, **check.env}
    active = [f"{variables[name]}/bin/python" for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if variables.get(name)]
    paths = [await host.which(name, search) for name in (*active, "python3", "python", sys.executable)]
    refusal = None
    for path in dict.fromkeys(path for path in paths if os.path.isabs(path)):
        try:
            return await _examine(check, host, path)
        except _Refused as refused:
            if not refusal and await _find_torch_beside(host, path):
                refusal = refused
        except _NoSuchUser:
            raise
        except Unreadable:
            continue
    if refusal:
        raise refusal
    return None


async def _examine(check: PyTorchOptions, host: Host, path: str) -> Interpreter:
    """Asks an interpreter for its PyTorch. Raises `Unreadable` if it has none that we can use."""
    interpreter = Interpreter(path, check.user if os.geteuid() == 0 else "", check.env)
    await _require_trust(host, interpreter, [path, *await _find_torch_beside(host, path)])
    try:
        done = await interpreter.run(host.within(LOOKUP_TIMEOUT), _LOOKUP, subject=f"find torch in {path}")
    except Hung:
        raise Unreadable(f"{path} did not start within {LOOKUP_TIMEOUT:.0f}s") from None
    except OSError as error:
        raise Unreadable(f"cannot run {path}: {error.strerror}") from None
    if interpreter.user and done.status == os.EX_NOUSER:
        raise _NoSuchUser(f"cannot run PyTorch as {interpreter.user}: there is no such user")
    try:
        torch = msgspec.json.decode(done.stdout.rpartition(_MARK)[2].partition("\n")[0], type=TorchBuild)
    except msgspec.DecodeError:
        why = done.find_interruption() or done.stderr.strip().rpartition("\n")[2] or "it is not a Python"
        raise Unreadable(f"cannot use {path}: {one_line(why)}") from None
    if not torch.origin:
        raise Unreadable(f"{path} has no PyTorch; install it, or set `python` to another interpreter")
    if torch.python < (3, 9):
        raise Unreadable(f"{path} is Python {torch.python[0]}.{torch.python[1]}, and the test needs 3.9 or later")
    await _require_trust(host, interpreter, [torch.origin])
    return msgspec.structs.replace(interpreter, torch=torch)


async def _require_trust(host: Host, interpreter: Interpreter, files: list[str]) -> None:
    as_root = os.geteuid() == 0 and (interpreter.user == "root" or not interpreter.user.strip("0"))
    if as_root and (why := await host.probe(interpreter.path, file_probes.find_untrusted, files)):
        raise _Refused(interpreter.path, why)


async def _find_torch_beside(host: Host, path: str) -> list[str]:
    """The PyTorch of the environment that an interpreter lies in, found without running it."""
    pattern = f"{Path(path).parent.parent}/lib*/python*/site-packages/torch/__init__.py"
    return list(await host.probe(path, file_probes.folders, pattern, (), False))

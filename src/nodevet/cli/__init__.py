"""The command line. This file runs once for every job, so it imports only what the command needs."""

import gc
import posix
import sys

# The commands that start once for every job, and where their `fast(args)` is. It returns None to leave it to click.
_FAST = {
    "gate": "nodevet.cli.fast_gate",
    "run": "nodevet.cli.fast_run",
    "slurm": "nodevet.cli.fast_slurm",
    "hq": "nodevet.cli.fast_hq",
    "nhc": "nodevet.cli.fast_nhc",
}


def main() -> None:
    if (name := sys.argv[0].rpartition("/")[2]).startswith("nhc"):  # a symbolic link, whose name is NHC's context
        _load(_FAST["nhc"])
        _exit_nhc(sys.modules[_FAST["nhc"]].fast(sys.argv[1:], name))
    if module := _FAST.get("".join(sys.argv[1:2])):
        _load(module)
        try:
            status = sys.modules[module].fast(sys.argv[2:])
        except KeyboardInterrupt:
            status = 130
        if status is not None:
            (_exit_nhc if sys.argv[1] == "nhc" else _exit)(status)
    from nodevet.cli.app import run

    run()


def _exit(status: int) -> None:
    """Exits without Python's teardown, which is a twentieth of a gate's time, unless something wants to run at exit."""
    if "atexit" in sys.modules:
        sys.exit(status)
    posix._exit(status)  # a gate writes only whole lines to standard error, so nothing is left in a buffer


def _exit_nhc(status: int) -> None:
    """Like `_exit`. As asyncio always registers something to run at exit, this runs that and empties the buffers."""
    import atexit

    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (OSError, AttributeError):  # a stream is broken or was never open, which Python's own exit deals with
        sys.exit(status)
    posix._exit(status)


def _load(module: str) -> None:
    """Imports a module with the garbage collector off. Its searches, then and at exit, are a sixth of a short run."""
    gc.disable()
    if module == _FAST["nhc"] and "ssl" not in sys.modules:
        _import_asyncio_without_tls()
    __import__(module)
    gc.freeze()
    gc.enable()


def _import_asyncio_without_tls() -> None:
    """Spares `nodevet nhc`, which speaks no TLS, the loading of OpenSSL. asyncio supports a Python that has none."""
    sys.modules["ssl"] = None  # type: ignore[assignment]  # makes `import ssl` fail
    __import__("asyncio")
    del sys.modules["ssl"]


def parse(
    args: list[str], valued: tuple[str, ...], flags: tuple[str, ...] = ()
) -> tuple[dict[str, list[str]], list[str]] | None:
    """Splits arguments into options, and the words after them or after `--`. None if anything is unusual."""
    options: dict[str, list[str]] = {}
    words = iter(args)
    for word in words:
        name, equals, value = word.partition("=")
        if word == "--" or not word.startswith("-"):
            return options, [*words] if word == "--" else [word, *words]
        if name in valued:
            if not equals and (value := next(words, "-")).startswith("-"):
                return None
        elif word not in flags:
            return None
        options.setdefault(name, []).append(value)
    return options, []

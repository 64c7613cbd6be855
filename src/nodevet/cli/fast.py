"""`gate` for the common case, without click. Whatever is unusual is left to the full command."""

import sys

from nodevet.api import gate as protocol


def gate(args: list[str]) -> int | None:
    """The exit status, or None if the full command must take over."""
    options = _parse(args)
    if options is None:
        return None
    endpoint = "".join(options.get("--endpoint", ())[-1:])
    groups = ",".join(options.get("--group", ()))
    gpus = options["--gpus"][-1] if "--gpus" in options else None
    fresh = "--fresh" in options or bool(groups)
    timeout = protocol.fresh_timeout(groups) if fresh else protocol.QUICK_TIMEOUT
    for path in [protocol.socket_path(endpoint)] if "--endpoint" in options else protocol.default_sockets():
        try:
            connection = protocol.connect(path, timeout)
        except OSError:
            continue
        try:
            status, sentence = protocol.ask(connection, protocol.request(fresh, groups, gpus))
        except KeyboardInterrupt:
            return 130
        except OSError as error:
            status, sentence = 3, f"no answer from the agent at {path}: {error.strerror or error}"
        if status:
            sys.stderr.write(f"nodevet: {sentence}\n")
        return status
    return None


def _parse(args: list[str]) -> dict[str, list[str]] | None:
    options: dict[str, list[str]] = {}
    words = iter(args)
    for word in words:
        name, equals, value = word.partition("=")
        if name in ("--endpoint", "--group", "--gpus"):
            if not equals and (value := next(words, "-")).startswith("-"):
                return None
        elif word != "--fresh":
            return None
        options.setdefault(name, []).append(value)
    return options

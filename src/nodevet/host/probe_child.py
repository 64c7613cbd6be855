"""The probe child: runs for the agent the functions that can hang, which are in the `*_probes` modules beside it.

It runs by path and with no site packages, to stay small. So a probe module may import only the standard library and
modules of ours that do likewise, and its arguments and results must be plain data.

A request is `(number, whether it gets a thread, module, function, arguments)`. Calls about different subjects may run
at the same time. The child says `(number, thread id)` as it begins, and then `(number, (errno, result or error text,
file name))`. Each message is marshalled, and four bytes of length go before it.
"""

import _thread
import marshal
import os
import sys

ECHILD = 10
_writing = _thread.allocate_lock()


def _register_packages() -> None:
    """Makes our modules importable without their packages' `__init__` files, which import most of the agent."""
    top = os.path.dirname(os.path.dirname(__file__))
    for name in ("nodevet", "nodevet.config", "nodevet.host", "nodevet.runtime"):
        package = sys.modules[name] = type(sys)(name)
        package.__path__ = [os.path.join(top, name.partition(".")[2])]


def _send(number: int, body: object) -> None:
    data = marshal.dumps((number, body))  # type: ignore[arg-type]
    with _writing:
        sys.stdout.buffer.write(len(data).to_bytes(4) + data)
        sys.stdout.buffer.flush()


def _answer(number: int, module: str, name: str, arguments: tuple[object, ...]) -> None:
    try:
        function = getattr(__import__(module, fromlist=[name]), name)
        _send(number, _thread.get_native_id())  # only now, so that a slow import is not held against the subject
        try:
            _send(number, (0, function(*arguments), None))
        except OSError as error:
            _send(number, (error.errno or 5, error.strerror, error.filename))
    except Exception as error:  # with no reply, the subject would be called hung
        _send(number, (ECHILD, f"the probe {name} crashed: {type(error).__name__}", None))


def _answer_or_exit(number: int, module: str, name: str, arguments: tuple[object, ...]) -> None:
    try:
        _answer(number, module, name, arguments)
    except BaseException:
        os._exit(1)


def serve() -> None:
    _register_packages()
    __import__("nodevet.host.file_probes")  # now, as hundreds of threads that waited for it would begin late
    _thread.stack_size(1 << 20)
    while size := sys.stdin.buffer.read(4):
        data = sys.stdin.buffer.read(int.from_bytes(size))  # `marshal.load` would read item by item
        number, threaded, *call = marshal.loads(data)
        if threaded:
            try:
                _thread.start_new_thread(_answer_or_exit, (number, *call))
                continue
            except RuntimeError:  # no thread can be started, so the calls after this one wait
                pass
        _answer(number, *call)


# An agent from before an upgrade would wait for ever for an answer, and call a good mount hung.
if __name__ == "__main__" and sys.argv[1:] == ["3"]:
    serve()

"""Wraps Ray tasks, so that one which fails has its node checked before it gives up."""

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from nodevet.jobs.gate import say
from nodevet.jobs.job import MAX_REQUEUES
from nodevet.schedulers.ray.failure import TaskFailure, announce_guard

F = TypeVar("F", bound=Callable[..., Any])
GUARDED = "_nodevet_guarded"  # an attribute of our wrappers


@overload
def guard(function: F, /, *, max_requeues: int = MAX_REQUEUES) -> F: ...
@overload
def guard(*, max_requeues: int = MAX_REQUEUES) -> Callable[[F], F]: ...
def guard(function: F | None = None, /, *, max_requeues: int = MAX_REQUEUES) -> F | Callable[[F], F]:
    """Guards a task or an actor's method. Write it below `@ray.remote`.

    If the task raises and its node is at fault, it waits for the worker to be removed, and Ray runs it elsewhere. After
    `max_requeues` such moves, or on a good node, its exception stands.
    """
    _require_count(max_requeues)
    if function is not None:
        return cast(F, _wrap(function, max_requeues))
    # Ray calls a setup hook with no arguments. Returning a decorator to it would silently guard nothing.
    if sys._getframe(1).f_globals.get("__name__", "").endswith("runtime_env.setup_hook"):
        guard_job()
    return lambda function: cast(F, _wrap(function, max_requeues))


def guard_job(*, max_requeues: int = MAX_REQUEUES) -> None:
    """Guards every task that this worker process runs, but no actor. It is for Ray's `worker_process_setup_hook`."""
    _require_count(max_requeues)
    try:  # Ray has no public hook around a task
        import ray._private.worker

        worker = ray._private.worker.global_worker
        if worker.mode in (None, ray.SCRIPT_MODE):
            raise RuntimeError(
                "guard_job runs in Ray's workers; write "
                'ray.init(runtime_env={"worker_process_setup_hook": "nodevet.ray.guard_job"})'
            )
        manager = worker.function_actor_manager
        load = manager.get_execution_info
    except (ImportError, AttributeError) as error:
        say(f"cannot guard a whole job on this Ray ({error}); put @nodevet.ray.guard on its tasks")
        return

    def load_guarded(job_id: Any, descriptor: Any) -> Any:
        info = load(job_id, descriptor)
        if descriptor.is_actor_method() or hasattr(info.function, GUARDED):
            return info
        return info._replace(function=_wrap(info.function, max_requeues))

    manager.get_execution_info = load_guarded


def _require_count(max_requeues: object) -> None:
    if type(max_requeues) is not int or max_requeues < 0:
        raise ValueError(f"max_requeues must be a whole number, 0 or more, and not {max_requeues!r}")


def _wrap(function: Callable[..., Any], max_requeues: int) -> Callable[..., Any]:
    """Ray treats generators and coroutines differently, so the wrapper is of the same kind as the function."""
    if hasattr(function, "remote") and hasattr(function, "options"):
        raise TypeError("write @ray.remote above @guard; for an actor, put @guard on its methods")
    if inspect.isclass(function):
        raise TypeError(f"put @guard on the methods of {function.__name__}, and not on the class")
    if isinstance(function, staticmethod | classmethod):
        raise TypeError(f"write @{type(function).__name__} above @guard")
    if not callable(function):
        raise TypeError(f"guard takes a function, and not {function!r}; its one option is max_requeues=N")

    def guarded_function(*args: Any, **kwargs: Any) -> Any:
        began = _begin()
        try:
            return function(*args, **kwargs)
        except Exception as error:
            TaskFailure(error, began, max_requeues).handle()
            raise

    def guarded_generator(*args: Any, **kwargs: Any) -> Any:
        began = _begin()
        try:
            return (yield from function(*args, **kwargs))
        except Exception as error:
            TaskFailure(error, began, max_requeues).handle()
            raise

    async def guarded_coroutine(*args: Any, **kwargs: Any) -> Any:
        began = _begin()
        try:
            return await function(*args, **kwargs)
        except Exception as error:
            await TaskFailure(error, began, max_requeues).handle_in_thread()
            raise

    async def guarded_async_generator(*args: Any, **kwargs: Any) -> Any:
        began, sent = _begin(), None
        try:
            async with contextlib.aclosing(function(*args, **kwargs)) as items:
                while True:
                    sent = yield await items.asend(sent)
        except StopAsyncIteration:
            return
        except Exception as error:
            await TaskFailure(error, began, max_requeues).handle_in_thread()
            raise

    wrapper: Callable[..., Any] = guarded_function
    if inspect.isgeneratorfunction(function):
        wrapper = guarded_generator
    elif inspect.iscoroutinefunction(function):
        wrapper = guarded_coroutine
    elif inspect.isasyncgenfunction(function):
        wrapper = guarded_async_generator
    setattr(wrapper, GUARDED, True)
    return functools.update_wrapper(wrapper, function)


def _begin() -> float:
    announce_guard()
    return time.monotonic()

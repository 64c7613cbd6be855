"""Blocking work whose caller stops waiting."""

import asyncio
import gc
import threading

import pytest

from nodevet.runtime.threads import in_thread


def test_an_error_reaches_its_caller_and_is_not_logged_when_that_has_given_up():
    async def main():
        logged, given_up, ended = [], threading.Event(), asyncio.Event()
        asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context["message"]))

        def fail():
            given_up.wait()
            raise OSError("too late")

        work = in_thread(fail)
        work.add_done_callback(lambda _: ended.set())
        await asyncio.wait([work], timeout=0)
        given_up.set()
        await ended.wait()
        del work
        with pytest.raises(OSError, match="too late"):
            await in_thread(fail)
        gc.collect()
        return logged

    assert asyncio.run(main()) == []

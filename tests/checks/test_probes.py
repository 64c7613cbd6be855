"""Many subjects, few children, and whose deadline counts."""

import asyncio
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest
from checks.parts import block
from machine import brief, make

from nodevet.host import Host, Hung, file_probes, probe_child, probe_pool
from nodevet.host.mount_requirements import inspect_mount
from nodevet.runtime import children

SLOW_CHILD = """
import os, runpy, signal, time
time.sleep({start})
def statvfs(path, real=os.statvfs):
    signal.pause() if "/dead" in path else time.sleep({answer})
    return real(path)
os.statvfs = statvfs
runpy.run_path({file!r}, run_name="__main__")
"""


@pytest.fixture
def nfs(machine, monkeypatch):
    """Mounts that are slow, or dead. Gives the list of the processes that are then started."""
    started, start = [], children.Child.__init__

    def counted(self, *args, **options):
        start(self, *args, **options)
        started.append(self.pid)

    def mount(healthy, dead=0, answer=0.002, start=0):
        paths = [*(f"/dead{n}" for n in range(dead)), *(f"/good{n}" for n in range(healthy))]
        for path in paths:
            machine.path(path).mkdir()
        lines = (f"{n} 1 0:{n} / {path} rw - nfs4 server:{path} rw\n" for n, path in enumerate(paths, 2))
        machine.write("/proc/self/mountinfo", "".join(lines))
        code = SLOW_CHILD.format(start=start, answer=answer, file=probe_child.__file__)
        monkeypatch.setattr(probe_pool, "_COMMAND", (sys.executable, "-I", "-S", "-c", code, probe_pool.PROTOCOL))
        return started

    monkeypatch.setattr(children.Child, "__init__", counted)
    return mount


def with_host(machine, work):
    async def main():
        host = Host(machine.root)
        try:
            return await work(host)
        finally:
            host.close()

    return asyncio.run(main())


@pytest.mark.parametrize(("dead", "answer"), [(0, 0.002), (0, 0.5), (100, 0.002)])
def test_500_mounts_need_few_processes(machine, nfs, monkeypatch, dead, answer):
    monkeypatch.setattr("nodevet.host.view.GRACE", 60)  # on a busy machine, late probes would be `unknown`
    started, check = nfs(500 - dead, dead, answer), make("mount")

    async def twice(host):
        return [await check.run(host.new_round().within(4)) for _ in range(2)]

    for findings in with_host(machine, twice):
        assert [finding.code or finding.outcome for finding in findings] == ["mount-hung"] * dead + ["pass"] * (
            500 - dead
        )
    assert len(started) <= 4


def test_healthy_mounts_answer_while_a_hundred_hang(machine, nfs, monkeypatch):
    monkeypatch.setattr(probe_pool, "QUEUE_FOR", 60)  # the first call blocks its child, however slowly that starts
    started = nfs(400, 100)

    async def work(host):
        ask = [inspect_mount(host.within(600), f"/dead{n}", (), alive=True) for n in range(100)]
        hanging = [*map(asyncio.create_task, ask)]
        await asyncio.gather(*(inspect_mount(host.within(30), f"/good{n}", (), alive=True) for n in range(400)))
        assert not any(task.done() for task in hanging)

    with_host(machine, work)
    assert len(started) == 2


def test_waiting_for_a_child_is_not_the_mounts_time(machine, nfs):
    nfs(1, start=60)
    assert brief(machine.run(make("mount", timeout="0.1s"))) == ["unknown mount:/good0"]


def test_a_hang_is_found_though_every_child_is_slow_to_start(machine, nfs):
    nfs(0, 1, start=1)
    check = make("mount")

    async def tries(host):
        return [brief(await check.run(host.within(1.5)))[0] for _ in range(3)]

    assert "fail mount:/dead0 mount-hung" in with_host(machine, tries)


def test_a_slow_mount_is_not_hung_because_several_checks_ask(machine, nfs):
    nfs(1, answer=0.4)

    async def work(host):
        return await asyncio.gather(*(make("mount").run(host.within(2)) for _ in range(8)))

    assert {finding.outcome for [finding] in with_host(machine, work)} == {"pass", "unknown"}


@pytest.mark.parametrize("order", [(0.05, 600), (600, 0.05)])
def test_each_caller_of_a_shared_read_has_its_own_deadline(machine, order):
    block(machine, "/slow")

    async def source(host):
        return await host.probe("slow", file_probes.read_text, host.path("/slow"))

    async def work(host):
        reads = {seconds: asyncio.create_task(host.within(seconds).once(source)) for seconds in order}
        with pytest.raises(Hung):
            await reads[0.05]
        pipe = os.open(machine.path("/slow"), os.O_RDWR)
        os.write(pipe, b"answer")
        while not reads[600].done() and select.select([pipe], [], [], 0)[0]:  # until the child has read it
            await asyncio.sleep(0.01)
        os.close(pipe)
        return await reads[600]

    assert with_host(machine, work) == "answer"


def test_a_shared_read_that_all_gave_up_is_made_again(machine):
    block(machine, "/slow")

    async def source(host):
        return await host.probe("slow", file_probes.read_text, host.path("/slow"))

    async def work(host):
        with pytest.raises(Hung):
            await host.within(0.5).once(source)
        machine.write("/slow", "answer")
        return await host.within(30).once(source)

    assert with_host(machine, work) == "answer"


def test_every_probe_module_loads_in_the_child_and_stays_light():
    modules = [f"nodevet.host.{file.stem}" for file in Path(probe_child.__file__).parent.glob("*_probes.py")]
    code = f"""
import sys
child = {{"__file__": {probe_child.__file__!r}, "__name__": "child"}}
exec(open(child["__file__"]).read(), child)
child["_register_packages"]()
for module in {modules!r}:
    __import__(module)
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-I", "-S", "-c", code], capture_output=True, text=True, check=True)
    assert {*loaded.stdout.split()} >= {*modules, "nodevet.runtime.proc_stat"}
    assert {*loaded.stdout.split()}.isdisjoint({"typing", "re", "enum", "collections"})

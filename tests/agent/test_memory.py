from agents import patched, until


def test_free_memory_is_given_back_after_each_change(agent):
    calls = agent.folder / "calls"
    calls.touch()
    counting = patched(
        "from nodevet.runtime import memory; memory.SETTLE = 0; import nodevet.cli.serve\n"
        f"memory.release_free_memory = lambda: open({str(calls)!r}, 'a').write('x')"
    )
    agent.start(prefix=counting)
    for wanted in (1, 2):
        until(lambda n=wanted: agent.client.report("a fan") and agent.client.clear("operator") and size(calls) >= n)


def size(file):
    return file.stat().st_size

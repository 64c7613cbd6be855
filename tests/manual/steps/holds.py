"""A node with one guarded job, which runs until the page is done with it."""

from agents import start_guard, until


def a_job_runs(node):
    node.agent.start()
    guard = node.stack.enter_context(start_guard(node.agent, "echo started; exec cat"))
    assert guard.first_line == "started"


def the_job_is_counted(node):
    until(lambda: (jobs := node.agent.verdict().jobs) and jobs.count == 1)

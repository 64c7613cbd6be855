"""A job that a fault turns away at its start is counted as saved."""

from agents import until

from nodevet.api import gate
from nodevet.api.report import FleetReport


def test_only_a_job_that_a_fault_refuses_is_saved(lite_hub, agent):
    hub, probe = lite_hub.start(), agent.switch()
    hub.enrol(agent).start()

    def ask(*words):
        return gate.ask_first([str(agent.socket)], ["gate", "fresh", *words]).status

    assert ask("job=1") == 0
    probe.fail()
    assert [ask(), ask("job=2"), ask("job=2")] == [1, 1, 1]
    until(lambda: [event.job for event in hub.events("job-refused")] == ["2", "2"])
    assert hub.client.get("report", FleetReport).jobs.turned_away == 1

import signal


def test_an_agent_that_loses_its_hub_as_it_is_told_to_stop_does_stop(lite_hub, agent):
    lite_hub.start().enrol(agent, "n1").start()
    lite_hub.shows(n1="healthy")
    agent.process.send_signal(signal.SIGSTOP)  # so that it learns of both at once
    lite_hub.stop()
    agent.process.terminate()
    assert agent.stop(signal.SIGCONT) == 0

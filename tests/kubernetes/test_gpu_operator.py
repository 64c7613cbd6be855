from nodevet.model import State, Verdict
from nodevet.schedulers.kubernetes.gpu_operator import UPGRADE, GpuOperator

HOUR = 3600


def waiting_for(*checks):
    return Verdict(node="gpu017", state=State.PENDING, waiting_for=checks)


def test_work_begins_only_when_the_jobs_are_gone_and_a_stale_label_lapses():
    operator = GpuOperator()
    assert not operator.current_work({UPGRADE: "wait-for-jobs-required"}, 0)
    assert operator.current_work({UPGRADE: "drain-required"}, 1 * HOUR)
    assert operator.current_work({UPGRADE: "drain-required"}, 2 * HOUR)
    assert not operator.current_work({UPGRADE: "drain-required"}, 4 * HOUR)


def test_a_missing_driver_softens_the_taint_of_an_otherwise_bad_node_only_for_a_while():
    operator, labels = GpuOperator(), {"nvidia.com/gpu.deploy.driver": "true"}
    assert operator.needs_node(labels, waiting_for("gpu", "ib"), ["gpu"], 0)
    assert not operator.needs_node(labels, waiting_for("gpu", "ib"), ["gpu"], HOUR)
    assert operator.needs_node(labels, waiting_for("gpu"), ["gpu"], HOUR)


def test_a_missing_driver_softens_nothing_where_no_operator_brings_one():
    for labels in (
        {},
        {"nvidia.com/gpu.deploy.driver": "false"},
        {"nvidia.com/gpu.deploy.driver": "pre-installed"},
        {"nvidia.com/gpu.deploy.driver": "true", "nvidia.com/gpu.deploy.operands": "false"},
    ):
        assert not GpuOperator().needs_node(labels, waiting_for("gpu"), ["gpu"], 0)

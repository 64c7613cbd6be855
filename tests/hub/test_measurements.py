"""What the hub keeps of its nodes' measurements, and the norms that it gives."""

import contextlib
import math
import random
import shutil
import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from agents import until
from hubs import measured
from msgspec.structs import replace

from nodevet.api.fleet import MAX_GROUPS, MAX_MEASUREMENTS
from nodevet.hub import spreads
from nodevet.hub.packing import MEASUREMENTS, pack
from nodevet.hub.storage.state import to_json
from nodevet.model import Basis, Better, Comparison
from nodevet.policy import outliers

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
SPEED = outliers.group_of(measured(0))


def packed(**nodes):
    return {name: pack(measurements, LONG_AGO) for name, measurements in nodes.items()}


def gpus(*values, **fields):
    return [measured(value, subject=f"gpu:0000:{n:02x}:00", **fields) for n, value in enumerate(values)]


def test_measurements_come_back_as_they_were_stored():
    given = [
        *gpus(640.5, 1e-9, uuid="GPU-1", model="H100", setup="bf16", tolerance=0.15),
        measured(3, better=Better.LOWER, comparison=Comparison.OUTLIER, expected=1.25, against=Basis.PAST),
        measured(-40, name="temperature", better=None),
    ]
    assert list(MEASUREMENTS.decode(to_json(pack(given, LONG_AGO))).unpack("gpu1")) == given


@pytest.mark.parametrize(
    "bad",
    [
        *({"value": value} for value in (math.nan, math.inf, -math.inf, 1e308)),
        *({"tolerance": value} for value in (math.nan, -1, 1e300)),
        {"expected": math.inf},
        *({key: text} for key in ("name", "setup", "subject", "uuid") for text in ("a\tb", "\x1b[2J", "x" * 1001)),
    ],
)
def test_one_bad_measurement_is_left_out_alone(bad):
    good = measured(1, name="good")
    assert list(pack([replace(measured(1), **bad), good], LONG_AGO).unpack("gpu1")) == [good]


def test_a_node_has_limited_room():
    assert len(pack([measured(1, name=f"m{n}") for n in range(5000)], LONG_AGO).groups) == MAX_GROUPS
    assert pack(gpus(*range(5000)), LONG_AGO).sizes == (MAX_MEASUREMENTS,)
    assert pack([measured(1)] * 5, LONG_AGO).sizes == (1,)


def test_a_norm_needs_three_nodes_with_the_same_hardware():
    assert spreads.find_norms(packed(a=gpus(*[100] * 8), b=gpus(*[100] * 8), c=gpus(*[50] * 8, model="A100"))) == {}


@pytest.mark.parametrize("others", [(1, 1), (8, 8), (1, 8)])
def test_a_node_with_many_values_does_not_outvote_the_others(others):
    nodes = packed(a=gpus(*[100] * others[0]), b=gpus(*[100] * others[1]), c=gpus(*[500] * 200))
    assert [norm.median for norm in spreads.find_norms(nodes).values()] == [100]


@pytest.mark.parametrize("better", list(Better))
@pytest.mark.parametrize("noise", [2, 8])
def test_the_spread_names_what_an_agent_would(better, noise):
    chance, nodes = random.Random(noise), {}
    for name in (f"gpu{n}" for n in range(200)):
        value = chance.gauss(100, noise) * chance.choice([1] * 18 + [0.7, 1.3])
        nodes[name] = [measured(value, node=name, better=better, tolerance=chance.choice([None, 0.05, 0.35]))]
    (spread,) = spreads.find_spreads(packed(**nodes))
    expected = [m for m in outliers.compare_nodes(own[0] for own in nodes.values()) if outliers.is_bad(m)]
    assert expected
    assert {(each.node, each.expected) for each in spread.suspects} == {(m.node, m.expected) for m in expected}
    assert (sum(spread.histogram), len(spread.histogram), spread.nodes) == (200, spreads.BINS, 200)


def test_a_spread_counts_all_outliers_and_names_the_worst():
    bad = {"comparison": Comparison.OUTLIER, "expected": 1000, "against": Basis.SIBLINGS}
    (spread,) = spreads.find_spreads(packed(a=gpus(*range(900, 0, -1), **bad)))
    assert (spread.outlier_count, spread.norm, spread.least, spread.most) == (900, None, 1, 900)
    assert [each.value for each in spread.outliers] == list(range(1, spreads.MAX_NAMED + 1))


def test_they_outlast_a_restart_and_go_with_their_node(hub):
    hub.start()
    first, second, third = (hub.node(f"gpu{n}", skew=skew) for n, skew in enumerate((0, 0, -90 * 86400)))
    first.measure(measured(100))
    second.measure(measured(101), measured(math.nan, name="broken"))
    first.measure(measured(100, node="gpu2"))  # it speaks only for itself
    assert first.norms(SPEED) == {}
    third.measure(measured(70, time=third.now()))
    until(lambda: first.norms(SPEED, "unknown") == {SPEED: 100}, "the norm")
    hub.stop()
    asking = hub.start().node("gpu0")
    assert asking.norms(SPEED) == {SPEED: 100}
    hub.command("forget", hosts="gpu2")
    until(lambda: not asking.norms(SPEED), "the norm to go")


def test_they_age_out_one_by_one(lite_hub):
    lite_hub.start(measurements_for="1h")
    hour_ago, other = datetime.now(UTC) - timedelta(hours=1), outliers.group_of(measured(0, name="other"))
    nodes = [lite_hub.node(f"gpu{n}") for n in range(3)]
    for node in nodes:
        node.measure(measured(1, time=hour_ago), measured(2, name="other"))
    assert nodes[0].norms(SPEED, other) == {other: 2}
    lite_hub.stop()
    asking = lite_hub.start(measurements_for="1s").node("gpu0")
    until(lambda: not asking.norms(other), "the stored ones to go")


@pytest.mark.parametrize("new_hub", [pytest.param("postgres", marks=pytest.mark.peer)], indirect=True)
def test_several_hubs_share_them(new_hub):
    hubs = [new_hub().start(), new_hub().start()]
    nodes = [hubs[n % 2].node(f"gpu{n}") for n in range(3)]
    for node, value in zip(nodes, (100, 101, 70), strict=True):
        node.measure(measured(value))
    until(lambda: all(node.norms(SPEED) == {SPEED: 100} for node in nodes), "both hubs to have the norm")


def test_the_database_of_the_first_release_takes_them(lite_hub):
    lite_hub.state_dir.mkdir(mode=0o700)
    shutil.copyfile(Path(__file__).parents[1] / "formats/0.1.0/hub.db", lite_hub.state_dir / "hub.db")
    lite_hub.start()
    for n in (1, 2, 3):
        lite_hub.node(f"new{n}").measure(measured(n))
    lite_hub.stop()
    assert lite_hub.start().node("new1").norms(SPEED) == {SPEED: 2}
    assert lite_hub.states()["gpu001"] == "unhealthy"
    with contextlib.closing(sqlite3.connect(f"file:{lite_hub.state_dir}/hub.db?mode=ro", uri=True)) as database:
        # Else a hub of 0.1.0 that shares the database could not start.
        assert database.execute("SELECT version_num FROM alembic_version").fetchall() == [("0001",)]


def test_an_agent_sends_them_again_to_a_new_hub(lite_hub, agent):
    finding = {"outcome": "pass", "measurements": [{"name": "speed", "value": 7, "better": "higher"}]}
    lite_hub.enrol(agent).switch().finds(finding)
    (own,) = agent.start().client.measurements().measurements
    lite_hub.start()
    others = [lite_hub.node(name) for name in ("a", "b")]
    for node, value in zip(others, (1, 9), strict=True):
        node.measure(replace(own, value=value))
    until(lambda: list(others[0].norms(outliers.group_of(own)).values()) == [7], "the agent's value")

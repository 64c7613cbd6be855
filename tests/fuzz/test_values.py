"""Durations, sizes, times, host lists and the IMEX file."""

import math
from datetime import UTC, datetime

from fuzzing import damaged, seeded, slow, soup, tried
from hypothesis import example, given
from hypothesis import strategies as st

from nodevet.checks.gpu.fabric import imex_domain
from nodevet.config import Amount, Duration, Size, hosts
from nodevet.config.times import parse_time

NOW = datetime(2026, 3, 2, 12, tzinfo=UTC)
TIMES = ["2026-03-02 11:00", "0001-01-01T00:00+05:00", "9999-12-31 23:59:59 utc", "@1772452649.5", "9:30", "2h ago"]


@seeded(100)
@given(soup(["1", "30", ".", ".5", " ", "s", "ms", "h", "weeks", "G", "iB", "b", "%"], 5))
def test_a_quantity_is_refused_or_finite_and_reads_back(text):
    for kind in (Duration, Size):
        if (value := tried(kind.parse, text)) is not None:
            assert 0 <= value < math.inf
            assert value > 2**60 or math.isclose(kind.parse(str(value)), value, rel_tol=0.05, abs_tol=0.001)
    if amount := tried(Amount.parse, text):
        assert 0 <= amount.of(100) <= (100 if amount.relative else math.inf)


@seeded(100)
@given(damaged(TIMES, [*"-+:.@TZW9", "today"]), st.booleans())
def test_a_time_is_refused_or_in_utc(text, ahead):
    moment = tried(lambda: parse_time(text, NOW, ahead=ahead))
    assert moment is None or moment.tzinfo is UTC


@seeded(100)
@given(damaged(["gpu[001-064],cpu7", "r[1-2]n[8-12/2].ib", "a[1,3,05]"], [*"[]-,/!&^@*%1a", "[1-3]"]))
@example("r[1-2]99999999999")
def test_a_host_list_is_refused_or_survives_folding(text):
    tried(hosts.parse, text)
    if names := tried(hosts.expand, text):
        assert sorted(hosts.expand(hosts.fold(names))) == sorted(names)


@seeded(40)
@given(damaged(["10.0.0.1\nfe80::1%ib0 # a rack\nnode-3.example.org\n"], [*"#,;"]))
def test_an_imex_file_is_refused_or_means_the_same_in_any_order(text):
    assert tried(imex_domain, text) == tried(imex_domain, "\r\n".join(reversed(text.splitlines())))


def test_long_values_take_linear_time():
    for parse in (Duration.parse, Amount.parse, lambda text: parse_time(text, NOW), hosts.expand, imex_domain):
        assert slow(parse, ["", "a[", "2026-03-02"], ["1", "a", " ", "1s ", "[", "1-2,", "[1]", "\n"]) == []

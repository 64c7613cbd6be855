"""Lines, words and match strings, against real bash where it is the judge."""

import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodevet.nhc import amounts, conf
from nodevet.nhc.match import matches, regex


def bash(script, *args):
    return subprocess.run(["bash", "-fc", script, "bash", *args], capture_output=True, text=True, timeout=20)


def test_a_file_as_people_save_it(tmp_path):
    text = '\ufeff# c\r\n * ||  a  "x   y" || b \\\r\n c\r\nFOO=bar\r\n\r\n* ||\r\n/^n/ || d "p\\.q" \'r\\\\.s\''
    (file := tmp_path / "nhc.conf").write_bytes(text.encode())
    assert [(line.number, line.target, line.command) for line in conf.parse(conf.read(file))] == [
        (2, "*", 'a "x y" || b c'),
        (4, "FOO=bar", ""),
        (7, "/^n/", "d \"p.q\" 'r\\.s'"),
    ]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.text("ab =#'\"$*!,{}~\\;-", max_size=12))
def test_a_plain_line_has_the_words_that_bash_finds(text):
    if words := conf.plain_words(f"x {text}"):
        assert bash(f"printf '%s\\n' x {text}").stdout.split("\n")[:-1] == [*words]


def test_globs_and_regexes_match_as_in_bash():
    texts = ["", "n007", "n007.example", "a b", "a/b", "sshd:", "/usr/sbin/sshd", "d", "1", "a.b", "ab", "abab", "]"]
    globs = [
        "*",
        "n007",
        "n0??",
        "*sshd",
        "n[0-1]*",
        "[!n]*",
        "@(a b|d)",
        "+(ab)",
        "a?(.)b",
        "n!(007)",
        "a!(b)",
        "[]]",
        r"a\.b",
    ]
    regexes = ["^n0+7$", "a[[:space:]]b", r"\d", r"a\.b", "(ab){2}", r"\<b", r"[\.]", "sshd:?$", "^a{,1}b", "^[^a-z]"]
    for patterns, operator, spell in ((globs, "==", "{}"), (regexes, "=~", "/{}/")):
        loop = f"for p in {shlex.join(patterns)}; do for t; do [[ $t {operator} $p ]]; echo $?; done; done"
        expected = iter(bash(loop, *texts).stdout.split())
        assert [(p, t) for p in patterns for t in texts if matches(t, spell.format(p)) != (next(expected) == "0")] == []


@pytest.mark.parametrize(
    ("host", "pattern", "expected"),
    [
        ("n007", "{login1,n[001-010]}", True),
        ("n007", "{n[010-001]}", True),
        ("n7", "{n[1-10]}", False),
        ("n007.example", "{n[001-010]}", False),
        ("n007.example", "!{n[001-010].example}", False),
    ],
)
def test_ranges(host, pattern, expected):
    assert matches(host, pattern) is expected


def test_a_prefix_assignment_sets_nothing_up():
    assert [conf.sets_up(line) for line in ("LC_ALL=C sleep 8", "A=(x y)", 'A="$B c"; true')] == [False, True, True]


def test_sizes():
    assert [amounts.size(text) for text in ("1", "1b", "2M", "010k", "1.5G", "1GiB")] == [
        1,
        1,
        2048,
        8,
        3 << 19,
        1 << 20,
    ]
    assert [amounts.format_size(kb) for kb in (0, 2 << 20, 1536 << 10, 1100 << 10)] == ["0kB", "2GB", "1536MB", "1GB"]


@pytest.mark.parametrize("words", ["a", "a b", "a/b", "(a)", "(a|b)", "(ab|)", "(|a|b-)"])
def test_a_regex_of_plain_words_matches_as_re2_does(words):
    texts = "", "a", "b", "ab", "ba", "a b", "a/b", "b-", "xay", "a\n", "\na", "A", "\udcffa"
    for pattern in (words, f"^{words}", f"{words}$", f"^{words}$"):
        plain, by_re2 = regex(pattern), regex(f"(){pattern}")
        assert [*map(plain, texts)] == [*map(by_re2, texts)], pattern

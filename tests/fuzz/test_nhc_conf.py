"""nhc.conf is read, linted and converted. None of these lines is ever run."""

import tomllib

from fuzzing import damaged, seeded, slow, soup, tried
from hypothesis import given
from hypothesis import strategies as st

from nodevet.cli import wiring
from nodevet.nhc import amounts, conf, convert, lint, match, outline

LINES = [
    "* || export TS=1 TIMEOUT=60",
    "{gpu[001-064],n[1-10]} || check_fs_mount_rw -t nfs -f /scratch",
    "/^gpu[0-9]+/ || check_fs_free /tmp 10%",
    "* || check_fs_ifree /tmp 1k",
    "* || check_fs_used /var 90%",
    "!login* || check_hw_physmem 1gb 2tb 5%",
    "* || check_hw_cpuinfo 2 64 128",
    "* || check_hw_swap 0 8g",
    "* || check_hw_ib 400 mlx5_0:1",
    "* || check_hw_eth eth0",
    "* || check_ps_loadavg 128",
    "* || check_ps_service -u root -S 'sshd'",
    "* || check_file_test -r -w -d /tmp",
    "* || check_cmd_output -t 5 -m '/ok$/' echo \"$(hostname)\" # why",
]
SYNTAX = [*"\\'\"`$(){}[]|#!*/-=. ", "||", "\\\n", "\u201c", "\udcff"]


def test_the_undamaged_lines_convert(tmp_path):
    (file := tmp_path / "site.conf").write_text("\n".join([*LINES, ""]))
    assert tomllib.loads(convert.convert(lint.LintSource.read(file, tmp_path / "scripts")))["checks"]


@seeded(60)
@given(st.lists(damaged(LINES, SYNTAX), min_size=1, max_size=4))
def test_a_damaged_file_is_refused_or_converts_to_a_configuration_that_loads(tmp_path, lines):
    old, new = tmp_path / "site.conf", tmp_path / "nodevet.toml"
    old.write_text("\n".join([*lines, ""]), errors="surrogateescape")
    if source := tried(lint.LintSource.read, old, tmp_path / "scripts"):
        assert all(problem.message.isprintable() for problem in lint.problems(source))
        if text := tried(convert.convert, source):
            new.write_text(text)
            assert tomllib.loads(text) and wiring.load(new)


@seeded(100)
@given(soup([*"!/{}[]()*?+@|^$\\,-.an1", "[:alpha:]", "!(", "[1-10]", "{,2}"]), soup([*"an1."], 3))
def test_a_match_string_is_refused_or_negates(pattern, text):
    for each in (pattern, f"/{pattern}/", f"{{{pattern}}}"):
        found = tried(match.matches, text[:20], each)
        assert tried(match.matches, text[:20], f"!{each}") is (None if found is None else not found)


@seeded(50)
@given(soup(["1", "0x", "f", ".5", "k", "GB", "i", "%", "e"], 4))
def test_an_amount_is_refused_or_can_be_spelt(text):
    tried(amounts.percent, text)
    for parse, spell in ((amounts.size, amounts.format_size), (amounts.count, amounts.format_count)):
        if (value := tried(parse, text)) is not None:
            assert spell(value)[0].isdigit()


def test_long_lines_and_patterns_take_linear_time():
    for parse in (conf.parse, conf.plain_words, conf.sets_up, outline.commands):
        assert slow(parse, ["", "a="], ["a", " ", "\\", "'", '"a', "(", "${", "a["]) == []
    assert slow(lambda pattern: match.matches("n1", pattern), [""], ["!", "[", "[[:", "!(a)", "@(", "*"]) == []
    assert slow(lambda pattern: match.regex(pattern)("n1"), [""], ["[", "a[", "("]) == []
    assert slow(lambda command_line: match.matches(command_line[:4096], "*!(a)sshd"), [""], ["b"]) == []

import subprocess
import sys
import tomllib

import pytest
from machine import make

from nodevet.agent import settings
from nodevet.errors import BadInput
from nodevet.nhc import conf
from nodevet.nhc.convert import convert
from nodevet.nhc.lint import LintSource


@pytest.fixture
def converted(tmp_path):
    """The tables of the result, which must load."""

    def run(text, **options):
        (tmp_path / "site.conf").write_bytes(text.encode(errors="surrogateescape"))
        (tmp_path / "out.toml").write_text(toml := convert(LintSource.read(tmp_path / "site.conf"), **options))
        settings.load(tmp_path / "out.toml")
        return tomllib.loads(toml).get("checks", {})

    return run


def test_the_command_prints_native_tables_and_keeps_the_rest(tmp_path):
    (tmp_path / "site.conf").write_text(
        "* || check_hw_cpuinfo 2 64 128\n* || N=4\nLOST=1\n* || check_ps_service -S munged\n* || check_site $N\n"
    )
    argv = [sys.executable, "-m", "nodevet", "init", "--from-nhc", tmp_path / "site.conf"]
    (tmp_path / "out.toml").write_text(text := subprocess.check_output(argv, text=True))
    checks = settings.load(tmp_path / "out.toml").checks
    assert [name.partition("-")[0] for name in checks] == ["cpu", "nhc.ps_service", "nhc.site"]
    _, service, site = checks.values()
    assert site.task.setup == ("N=4",)
    assert not service.actions
    assert "off until `actions = true`" in text
    assert "# Line 3: LOST=1" in text


@pytest.mark.parametrize(
    ("bounds", "failing", "passing"),
    [("1000 2000 10%", (909, 2223), (910, 2222)), ("1m 1025 3", (1020, 1029), (1021, 1028)), ("0 0 3%", (1,), (0,))],
)
def test_swap_keeps_its_bounds_to_the_kilobyte(converted, machine, bounds, failing, passing):
    check = make(**converted(f"* || check_hw_swap {bounds}\n")["swap"])
    for total in (*failing, *passing):
        machine.write("/proc/meminfo", f"MemTotal: 9 kB\nSwapTotal: {total} kB\nSwapFree: 0 kB\n")
        assert machine.run(check)[0].outcome == ("pass" if total in passing else "fail"), total


def test_space_is_native_only_on_what_must_be_mounted_for_writing(converted):
    tables = converted(
        "* || check_fs_mount_rw /a srv:/a nfs4\n* || check_fs_used /a 90%\n* || check_fs_ifree /a 2k\n"
        "* || check_fs_free /a 1GB\n* || check_fs_free /b 5%\n"
    )
    assert tables["mount-a"] == {
        "kind": "mount", "path": "/a", "type": "nfs4", "source": "srv:/a", "options": ["rw"], "alive": False
    }  # fmt: skip
    limits = [
        (tables[name]["min_free"], tables[name]["min_free_inodes"]) for name in ("space-a", "inodes-a", "space-a-2")
    ]
    assert limits == [("11%", 0), (0, 2000), ("1GiB", 0)]
    assert tables["nhc"]["lines"] == ["* || check_fs_free /b 5%"]


def test_targets_become_hosts_only_where_they_fit_the_same_names(converted):
    text = "{n[1-10],gpu7} || check_hw_eth ib0\ngpu* || check_hw_eth ib1\n"
    tables = converted(text)
    assert (tables["net-ib0"]["hosts"], tables["nhc"]["lines"]) == ("n[01-10],gpu7", ["gpu* || check_hw_eth ib1"])
    assert [*converted(text, short_names=False)] == ["nhc"]


@pytest.mark.parametrize(
    "text",
    [
        "* || check_hw_physmem 1g 2g\n* || check_hw_ib 200 mlx5_0:1\n* || check_hw_cpuinfo 8 8 8\n",
        "* || check_fs_mount -t nfs /a\n* || check_fs_mount -r /a\n",
        "* || check_fs_mount -0 /a\n* || check_fs_mount /a/\n",
        "* || check_hw_eth() { true; }\n* || check_hw_eth eth0\n",
        "* || . /etc/site.sh\n* || check_hw_eth eth0\n",
        "* || check_hw_eth eth0 || true\n* || check_file_test -r /a\n* || check_hw_swap 1g\n",
        "* || echo '\"\"\"' \"'''\" a\\\\.b \\\n  '\x1b\x7f\u2028\t[agent]'\n* || true \\\n\n* || false\n",
    ],
)
def test_what_has_no_equal_stays_as_it_is(converted, text):
    tables = converted(text)
    kept = conf.parse("\n".join(tables["nhc"]["lines"]))
    assert [*tables] == ["nhc"]
    assert [(line.target, line.command) for line in kept] == [(line.target, line.command) for line in conf.parse(text)]


def test_bytes_that_toml_cannot_hold_are_refused_unless_in_a_comment(converted):
    assert converted("* || true # caf\udce9\n")["nhc"]["lines"] == ["* || true # caf?"]
    with pytest.raises(BadInput, match="line 2 is not UTF-8"):
        converted("\n* || test -d /caf\udce9\n")

import asyncio
import os
from datetime import UTC, datetime, timedelta, timezone

import pytest
from agents import nodevet

from nodevet.agent import diagnosis, settings
from nodevet.api.endpoint import Endpoint
from nodevet.config import Amount, Duration, Size
from nodevet.config.times import parse_time
from nodevet.errors import BadInput

SCRATCH = '[checks.scratch]\nkind = "mount"\npath = "/scratch"\n'


@pytest.fixture
def load(tmp_path):
    def load(text, **extras):
        (tmp_path / "conf.d").mkdir(exist_ok=True)
        for name, extra in extras.items():
            (tmp_path / "conf.d" / f"{name}.toml").write_text(extra)
        (tmp_path / "nodevet.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return settings.load(tmp_path / "nodevet.toml")

    return load


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (SCRATCH + 'timout = "5s"', "checks.scratch.timout: unknown key; did you mean 'timeout'?"),
        (SCRATCH + 'every = "5 parsecs"', "checks.scratch.every: '5 parsecs' is not a duration"),
        (SCRATCH + "every = 0", "checks.scratch.every: must be at least"),
        (SCRATCH + "fail_after = 0", "checks.scratch.fail_after: must be at least 1"),
        (SCRATCH + 'fail_after = "two"', "checks.scratch.fail_after: Expected `int`"),
        (SCRATCH + 'severity = "critcal"', "did you mean 'critical'?"),
        (SCRATCH + 'hosts = "gpu[1-"', "checks.scratch.hosts: not a host list"),
        (SCRATCH + 'hosts = "gpu[1-99999999999]"', "checks.scratch.hosts: a host list may hold"),
        (SCRATCH + "every = 30s", "line 4"),
        ('[checks.a]\nkind = "moutn"', "checks.a.kind: unknown kind 'moutn'; did you mean 'mount'?"),
        ('[checks.a]\nkind = ""', "checks.a.kind: unknown kind ''"),
        ('[checks.a]\nknid = "mount"', "checks.a.knid: unknown key; did you mean 'kind'?"),
        ('[checks.a]\nkind = "disk_space"', "checks.a.path: this key is required"),
        ('[checks.a]\nkind = "mount"\npath = "scratch"', "not an absolute path"),
        ('[checks.a]\nkind = "script"\ncommand = []', "checks.a.command: must begin with"),
        ("[checks.lod]\nenabled = false", "did you mean 'load'?"),
        ('[checks."a b"]\nkind = "load"', "a check's name is"),
        ('[[checks]]\nkind = "load"', "checks: must be a table"),
        ("[agnet]", "agnet: unknown table; did you mean 'agent'?"),
        ('mode = "observe"', "it belongs under [agent]"),
        ('[agent]\nlisten = "0.0.0.0:7444"', "agent.listen: TCP needs a [tls] table"),
        ('[agent]\noperator_group = "no-such-group"', "agent.operator_group: no group is named"),
        ('[metrics]\nendpoint = "0.0.0.0:9477"', "metrics.endpoint: beyond loopback"),
        (b"# caf\xe9", "line 1 is not UTF-8"),
        pytest.param("#" * 2_000_000, "limit of 1 MiB", id="huge"),
    ],
)
def test_a_mistake_is_named(load, tmp_path, text, complaint):
    with pytest.raises(BadInput) as error:
        load(text)
    assert str(error.value).startswith(f"{tmp_path}/nodevet.toml: ") and complaint in str(error.value)


@pytest.mark.parametrize("command", ["check", "serve", "doctor"])
def test_a_mistake_exits_2_with_one_line(tmp_path, command):
    (tmp_path / "n.toml").write_text("[agnet]")
    for file in ("n.toml", "absent.toml"):
        done = nodevet(command, "--config", tmp_path / file)
        assert done.returncode == 2 and done.stderr.count("\n") == 1 and file in done.stderr


def test_conf_d_is_merged_key_by_key_and_blamed_by_name(load):
    loaded = load(SCRATCH + 'every = "1m"', b='[checks.scratch]\nevery = "3m"', a='[checks.scratch]\nevery = "2m"')
    assert (loaded.checks["scratch"].path, loaded.checks["scratch"].every) == ("/scratch", 180)
    with pytest.raises(BadInput, match=r"conf\.d/c\.toml: checks\.scratch\.evry"):
        load(SCRATCH, c="[checks.scratch]\nevry = 1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(load, encoding):
    sloppy = '  [Checks.scratch] \r\nKind = " Mount"\r\nPATH = "/scratch/ "\r\nfail-for = "3 Min"\r\nMode = "Observe"'
    assert load(sloppy.encode(encoding)).checks == load(SCRATCH + 'fail_for = 180\nmode = "observe"').checks


def test_hosts_and_enabled_choose_the_checks(load):
    for node, has in (("gpu017", True), ("GPU064.example.org", True), ("gpu17", False), ("login", True)):
        assert ("scratch" in load(f'[agent]\nnode = "{node}"\n{SCRATCH}hosts = "gpu[001-064], login"').checks) == has
    assert "load" not in load("[checks.load]\nenabled = false").checks
    assert "load" in load('[checks.load]\nenabled = false\nhosts = "elsewhere"').checks
    assert load("[agent]\ndefault_checks = false").checks == {}


def test_a_default_check_can_be_changed_and_deep_checks_have_their_own_defaults(load):
    checks = load(
        '[checks.disk]\nseverity = "critical"\n[checks.d]\nkind = "script"\ncommand = "true"\ngroups = "Deep"'
    ).checks
    assert (checks["disk"].path, checks["disk"].severity) == ("/", "critical")
    assert (checks["d"].deep, checks["d"].timeout, checks["d"].fail_after) == (True, 1800, 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root refuses")
@pytest.mark.parametrize("victim", ["nodevet.toml", "conf.d/a.toml", "conf.d", "."])
@pytest.mark.parametrize(
    "loosen", [lambda p: p.chmod(0o775), lambda p: p.chmod(0o757), lambda p: os.chown(p, 54321, 0)]
)
def test_root_refuses_a_configuration_that_another_user_can_write(load, tmp_path, victim, loosen):
    load("", a="")
    loosen(tmp_path / victim)
    with pytest.raises(BadInput, match="root refuses"):
        settings.load(tmp_path / "nodevet.toml")


def test_units():
    assert [Duration.parse(text) for text in (30, "1h30m", "1.5 hours", "250ms", "2D")] == [
        30,
        5400,
        5400,
        0.25,
        172800,
    ]
    assert [Size.parse(text) for text in (512, "1k", "1 KiB", "1kB", "1.5G")] == [512, 1024, 1024, 1000, 3 << 29]
    assert (Amount.parse("5 %").of(200), Amount.parse("1KiB").of(200)) == (10, 1024)
    for parse in (Duration.parse, Size.parse, Amount.parse):
        for text in ("", "-1", "1,5", "nan", True, "1e999", "9" * 400, "101%", "1" * 40 + "s!"):
            with pytest.raises(BadInput):
                parse(text)


NOW = datetime(2026, 3, 2, 13, tzinfo=UTC)


@pytest.mark.parametrize(
    "text",
    [
        "2h",
        "2 hours ago",
        "-120m",
        "2026-03-02T11:00:00Z",
        "2026-03-02t12:00:00+01:00",
        "2026-03-02 11:00 UTC",
        "2026-03-02 6:00 -0500",
        "1772449200",
        "@1772449200.0",
    ],
)
def test_times_as_people_type_them(text):
    assert parse_time(text, NOW) == datetime(2026, 3, 2, 11, tzinfo=UTC)


def test_a_time_with_no_zone_is_local_and_a_vague_one_is_refused():
    assert parse_time("2026-03-02 11:00", NOW) == datetime(2026, 3, 2, 11).astimezone()
    for text in ("30", "02/03/2026", "2026-13-01", "25:00", "soon", ""):
        with pytest.raises(BadInput, match="is not a time"):
            parse_time(text, NOW)


@pytest.mark.parametrize("text", ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"])
def test_a_time_that_stands_for_always_can_be_shown_in_any_zone(text):
    moment = parse_time(text, NOW)
    for hours in (-12, 14):
        assert moment.astimezone(timezone(timedelta(hours=hours))).year == int(text[:4])


def test_endpoints():
    assert {Endpoint.parse(text) for text in ("/run/a.sock", "unix:///run/a.sock", " unix:/run/a.sock")} == {
        Endpoint("/run/a.sock")
    }
    assert Endpoint.parse("gpu017:7444") == Endpoint(host="gpu017", port=7444)
    assert str(Endpoint.parse("[::1]:7444")) == "[::1]:7444"
    for text in ("", "host:port", "host:70000", "http://host:80", "/" + "x" * 200):
        with pytest.raises(BadInput):
            Endpoint.parse(text)


def test_codes_merge_by_file_and_those_for_xids_hold_for_nvml_too(load):
    first = '[checks.kernel.codes]\nxid-119 = "warning"\nxid-31 = "ignore"\noops = "ignore"'
    checks = load(first, a='[checks.kernel.codes]\nXID_31 = " Critical"\n[checks.gpu.codes]\nxid-119 = "ignore"').checks
    assert checks["kernel"].codes == {"xid-119": "warning", "xid-31": "critical", "oops": "ignore"}
    assert checks["gpu"].codes == {"xid-119": "ignore", "xid-31": "critical"}
    assert not load(first, a='[checks.kernel]\nmode = "observe"').checks["gpu"].codes
    with pytest.raises(BadInput, match=r"b\.toml: checks\.kernel\.codes: xid-79: unknown value 'warn'"):
        load(first, b='[checks.kernel.codes]\nxid-79 = "warn"')


def test_doctor_says_a_thing_once_and_finds_a_misspelt_code(load):
    lines = [f"* || check_hw_eth eth{number}" for number in range(16)]
    nhc = f'[checks.nhc]\nkind = "nhc"\ntimeout = "2m"\nlines = {lines}\n'
    codes = (
        '[checks.kernel.codes]\nxid-119 = "ignore"\nsxid-12020 = "ignore"\n[checks.gpu.codes]\nnvlink-dwn = "ignore"'
    )
    remarks = diagnosis.merge_repeats(asyncio.run(diagnosis.examine(load(nhc + codes))))
    typo, slow = [each.message for each in remarks if each.about.startswith("checks.")]
    assert typo == "it never gives the code nvlink-dwn; did you mean 'nvlink-down'?"
    assert "NVRx" in slow and slow.endswith(" and 12 more)")

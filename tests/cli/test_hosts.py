"""Which nodes a `[checks.NAME]` table is for."""

import pytest

from nodevet.agent import settings
from nodevet.config import hosts
from nodevet.errors import BadInput

SCRATCH = 'kind = "disk_space"\npath = "/scratch"\n'


@pytest.fixture
def check(tmp_path):
    """The check that a node gets from these tables, each in a file of its own; or None."""

    def load(node, *tables, name="a"):
        (tmp_path / "conf.d").mkdir(exist_ok=True)
        (tmp_path / "nodevet.toml").touch()
        for number, table in enumerate(tables):
            (tmp_path / f"conf.d/{number}.toml").write_text(f"[checks.{name}]\n{table}")
        return settings.load(tmp_path / "nodevet.toml", node=node).checks.get(name)

    return load


def test_each_later_table_applies_only_on_its_hosts(check):
    tables = [
        SCRATCH + "every = 1",
        'hosts = "n[1-2]"\nEvery = 2',
        'hosts = "n[2-3]"\nevery = 3',
        'hosts = "n4"\nenabled = false',
        "timeout = 9",
    ]
    found = [check(f"n{number}", *tables) for number in range(1, 6)]
    assert [each and (each.every, each.timeout) for each in found] == [(2, 9), (3, 9), (3, 9), None, (1, 9)]


def test_the_first_table_and_one_with_only_hosts_say_where_it_runs(check):
    def nodes(*tables):
        return [node for node in ("n1", "n2", "n3") if check(node, *tables)]

    assert nodes(SCRATCH, 'hosts = "n2"') == ["n2"]
    assert nodes(SCRATCH + 'hosts = "n[1-2]"', 'hosts = "n2"\nevery = 2') == ["n1", "n2"]
    assert nodes(SCRATCH + 'hosts = "n1"', 'hosts = "n2"\nevery = 2') == ["n1", "n2"]
    assert nodes(SCRATCH + 'hosts = "n1"', 'hosts = ""') == ["n1", "n2", "n3"]


def test_a_default_check_keeps_the_changes_for_all_hosts(check):
    tables = 'severity = "critical"', 'hosts = "n1"\npath = "/local"'
    found = [check(node, *tables, name="disk") for node in ("n1", "n2")]
    assert [(each.path, each.severity) for each in found] == [("/local", "critical"), ("/", "critical")]
    assert [bool(check(node, *tables, 'hosts = "n1"', name="disk")) for node in ("n1", "n2")] == [True, False]


def test_a_later_table_may_have_a_kind(check):
    tables = SCRATCH + 'min_free = "5%"', 'hosts = "n[1-2]"\nkind = "mount"', 'hosts = "n1"\ntype = "nfs"'
    found = [check(node, *tables) for node in ("n1", "n3")]
    assert [(each.kind, each.path) for each in found] == [("mount", "/scratch"), ("disk_space", "/scratch")]
    apart = 'hosts = "n1"\nkind = "mount"\npath = "/a"\ntype = "nfs"', 'hosts = "n2"\nkind = "mount"\npath = "/b"'
    assert [bool(check(node, *apart).type) for node in ("n1", "n2")] == [True, False]


@pytest.mark.parametrize("mistake", ['min_free = "lots"', "min_fre = 1", 'kind = "moutn"'])
@pytest.mark.parametrize("listed", ["n2", "n[1-2]"])
def test_a_mistake_for_other_hosts_is_found(check, listed, mistake):
    with pytest.raises(BadInput, match=r"1\.toml: checks\.a\.(min_fre|kind)"):
        check("n1", SCRATCH, f'hosts = "{listed}"\n{mistake}', 'hosts = "n1"\nmin_free = "1%"')


@pytest.mark.parametrize(
    ("listed", "fitting"),
    [
        ("gpu*", "gpu001 gpu12.example.org"),
        ("GPU??, login", "gpu12.example.org login"),
        ("*!gpu12", "gpu001 login"),
        ("gpu[0-1]*&*1", "gpu001"),
        ("gpu*,login.example.org!gpu12", "gpu001"),
        ("gpu001,gpu[11,12]!gpu12.example.org", "gpu001"),
        ("*.example.org", "gpu12.example.org"),
    ],
)
def test_wildcards(check, listed, fitting):
    nodes = "gpu001", "gpu12.example.org", "login"
    assert [node for node in nodes if check(node, f'{SCRATCH}hosts = "{listed}"')] == fitting.split()


@pytest.mark.parametrize("listed", ["@gpu", "{gpu1}", "/gpu/", "a;b", ",", "gpu[a-c]", "gpu.+", "gpu.*"])
def test_a_list_that_could_fit_no_host_is_refused(check, listed):
    with pytest.raises(BadInput, match="hosts: not a host list"):
        check("gpu1", f'{SCRATCH}hosts = "{listed}"')


@pytest.mark.parametrize("listed", ["gpu*", "gpu?"])
def test_a_list_of_nodes_to_act_on_takes_no_wildcard(listed):
    with pytest.raises(BadInput, match="only names, ranges"):
        hosts.expand(listed)


def test_a_required_key_that_only_some_hosts_get_narrows_the_check_but_a_mistake_does_not(check):
    for_n1 = 'hosts = "n1"\npath = "/local"\nmin_free = "1%"'
    assert [bool(check(node, 'kind = "disk_space"', for_n1)) for node in ("n1", "n2")] == [True, False]
    with pytest.raises(BadInput, match="min_free"):
        check("n2", f'{SCRATCH}min_free = "lots"', for_n1)

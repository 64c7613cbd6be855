"""A configuration with a mistake, and then a restart."""

import os
import urllib.request

import pytest
from agents import nodevet, until
from processes import free_port
from slurm.standin import Slurm

from nodevet.agent import settings
from nodevet.api import last_good

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture
def site(agent):
    """An agent that ran once, with a failing script, a failing NHC line and rules of its own."""
    agent.switch().fail()
    for name, text in {
        "scripts/site.nhc": 'check_site() { die 1 "the site says no"; }',
        "site.conf": "* || check_site\n",
        "rules.toml": '[xids.13]\nseverity = "warning"\n',
        "kern.log": "",
        "conf.d/a.toml": "",
    }.items():
        (agent.folder / name).parent.mkdir(exist_ok=True)
        (agent.folder / name).write_text(text)
    agent.check("nhc", "nhc", path=agent.folder / "site.conf")
    agent.check("kernel", "kernel_log", path=agent.folder / "kern.log", rules=[agent.folder / "rules.toml"])
    agent.start().stop()
    return agent


def restart(agent):
    """On the files as they are."""
    agent.write = lambda: agent.config
    try:
        return agent.start()
    finally:
        del agent.write


def append(text):
    return lambda file: file.write_text(f"{file.read_text()}\n{text}\n")


def untrust(file):
    file.write_text("check_site() { :; }")
    file.chmod(0o666)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("nodevet.toml", lambda file: file.write_text("not TOML at all")),
        ("nodevet.toml", os.unlink),
        ("conf.d/a.toml", append('[agent]\nstate_dir = "elsewhere"\nmdoe = 1')),
        ("conf.d/b.toml", os.mkdir),
        ("site.conf", os.unlink),
        ("rules.toml", append("[[")),
        ("rules.toml", os.unlink),
        pytest.param("nodevet.toml", untrust, marks=as_root),
        pytest.param("scripts/site.nhc", untrust, marks=as_root),
    ],
)
def test_it_starts_on_the_last_good_configuration(site, name, spoil):
    spoil(site.folder / name)
    verdict = restart(site).client.run()
    assert name in verdict.reload_error and name in site.events("reload-failed")[0].message
    assert {check.name: check.outcome for check in verdict.checks} == {
        "probe": "fail",
        "nhc.site": "fail",
        "kernel": "pass",
    }


def test_the_metric_shows_it_until_a_good_reload_which_is_then_the_last_good(agent):
    address = f"127.0.0.1:{free_port()}"
    agent.tables["metrics"] = {"endpoint": address}

    def metrics():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as reply:
            return reply.read().decode()

    agent.start().stop()
    agent.options["mode"] = "hunter2"
    assert "hunter2" in agent.start().verdict().reload_error
    assert "nodevet_config_reload_failed 1.0" in metrics() and "hunter2" not in metrics()
    del agent.options["mode"]
    agent.switch("added")
    agent.reload()
    assert "nodevet_config_reload_failed 0.0" in metrics() and not agent.verdict().reload_error
    for _ in range(2):
        agent.stop()
        agent.config.write_text("[")
        assert [check.name for check in restart(agent).client.run().checks] == ["added"]


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_mistake_that_shows_only_at_the_start(agent, reloaded):
    agent.start().options["guest_endpoint"] = agent.config / "guest.sock"
    if reloaded:
        assert agent.reload().code == "reloaded"
    agent.stop()
    assert "cannot listen" in agent.start().verdict().reload_error


def test_a_second_agent_is_still_refused(agent):
    agent.start().switch()
    done = nodevet("serve", "--config", agent.write())
    assert (done.returncode, "already using" in done.stderr) == (2, True)


def test_another_configuration_does_not_get_the_copy(site):
    (other := site.folder / "other.toml").write_text(f"{site.config.read_text()}\n[")
    assert nodevet("serve", "--config", other, "--state-dir", site.state_dir).returncode == 2
    assert nodevet("serve", "--config", other).returncode == 2


def test_without_the_link_the_broken_file_still_leads_to_the_copy(site):
    [copy] = site.state_dir.glob("last-good-*")
    (last_good.default_state_dir() / copy.name).with_suffix(".link").unlink()
    site.config.write_text(f"oops\n{site.config.read_text()}\n[")
    assert restart(site).verdict().reload_error


@pytest.mark.parametrize(
    "spoil",
    [
        lambda copy: copy.chmod(0o666),
        lambda copy: copy.write_text('{"config": 1'),
        pytest.param(lambda copy: os.chown(copy, 54321, 0), marks=as_root),
    ],
)
def test_the_copy_is_private_and_counts_only_if_it_is_sound(site, spoil):
    [copy] = site.state_dir.glob("last-good-*")
    assert copy.stat().st_mode & 0o777 == 0o600
    spoil(copy)
    site.config.write_text("[")
    done = nodevet("serve", "--config", site.config)
    assert (done.returncode, "not valid TOML" in done.stderr) == (2, True)


def test_a_copy_that_cannot_be_saved_stops_nothing(site):
    [copy] = site.state_dir.glob("last-good-*")
    copy.unlink()
    copy.mkdir()
    assert site.start().reload().code == "reloaded"
    assert "cannot save a copy" in site.log


@pytest.mark.parametrize("copied", [True, False])
def test_commands_still_find_the_agent(site, copied):
    """Users other than the agent's have no copy."""
    site.start()
    if copied:
        site.config.write_text("[")
    else:
        next(site.state_dir.glob("last-good-*")).unlink()
        append("[")(site.config)
    assert nodevet("gate", "--config", site.config).returncode == 1
    assert nodevet("run", "--config", site.config, "--", "true").returncode == 75


@pytest.mark.parametrize("running", [True, False])
def test_the_prolog_and_the_guards_still_protect_the_node(agent, running):
    slurm = Slurm(agent.folder / "slurm")
    agent.tables["slurm"] = {**slurm.options, "every": "1h"}
    probe = agent.switch()
    agent.start()
    if not running:
        agent.stop()
    probe.fail()
    agent.config.write_text("[")
    done = nodevet("slurm", "prolog", "--config", agent.config, env={**os.environ, "SLURMD_NODENAME": "gpu017"})
    assert done.returncode == 1
    slurm.shows("nodevet: probe: it is broken")
    assert [*settings.load(agent.config, schedulers=None).checks] == ["probe"]


def test_the_copy_is_written_again_when_its_folder_is_deleted(site):
    site.start().state_dir.rename(site.state_dir.with_name("gone"))  # at once, as the agent may be writing there
    site.client.report("a fan rattles")
    until(lambda: last_good.find(site.config, site.state_dir), "the copy")

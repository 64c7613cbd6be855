import shutil
import subprocess
import sys

import pytest
from agents import nodevet

BROKEN = "nodevet: probe: it is broken"
ENV = {"SLURMD_NODENAME": "gpu017"}
KEYS = "Prolog", "Epilog", "HealthCheckProgram"


@pytest.fixture
def probe(agent, slurm):
    probe = agent.switch()
    agent.write()
    return probe


def install(agent, *options):
    """The settings that it prints."""
    done = nodevet("slurm", "install", agent.folder / "hooks", "--config", agent.config, *options)
    assert done.returncode == 0, done.stderr
    return dict(line.split("=", 1) for line in done.stdout.splitlines() if not line.startswith("#"))


def site_program(path, body=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho ${{0##*/}} >>{path.parent}/../ran\n{body}\n")
    path.chmod(0o755)
    return path


def test_installed_hooks_need_no_environment(agent, slurm, probe):
    config = agent.config.rename(agent.folder / "it's $(gpu017).toml")
    done = nodevet("slurm", "install", agent.folder / "hooks", "--config", str(config).replace("gpu017", "%n"))
    lines = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
    probe.fail()
    statuses = [subprocess.call([lines[key]], env=ENV) for key in ("Prolog", "Epilog", "HealthCheckProgram")]
    assert (statuses, slurm.reason, "RequeueExit" in lines) == ([1, 0, 0], BROKEN, False)


def test_install_names_the_socket_and_spares_a_sites_script(agent, probe):
    arguments = "slurm", "install", agent.folder / "hooks", "--config", agent.config
    assert [nodevet(*arguments).returncode for _ in range(2)] == [0, 0]
    prolog = agent.folder / "hooks/nodevet-prolog"
    assert f"--endpoint={agent.socket}" in prolog.read_text()
    prolog.write_text(own := f"#!{sys.executable}\n")
    assert (nodevet(*arguments).returncode, prolog.read_text()) == (2, own)


def test_a_trial_runs_beside_the_sites_programs_and_changes_nothing_else(agent, slurm, probe):
    agent.options["mode"] = "observe"
    agent.write()
    for name in ("10-a", "20-b"):
        site_program(agent.folder / "prolog.d" / name)
    epilog, nhc = site_program(agent.folder / "site/it's $(x)", "exit 4"), site_program(agent.folder / "site/nhc")
    last = site_program(agent.folder / "site/last", "exit 3")
    site = f"Prolog[0] = {agent.folder}/prolog.d/*\nProlog[1] = {last}\nEpilog = {epilog}\nHealthCheckProgram = {nhc}\n"
    slurm.set(config=site + "HealthCheckInterval = 60 sec\n")
    probe.fail()
    lines = install(agent)
    assert tuple(lines) == KEYS
    assert [subprocess.call([lines[key]], env=ENV) for key in KEYS] == [3, 4, 0]
    assert (agent.folder / "ran").read_text().splitlines() == ["20-b", "10-a", "last", "it's $(x)", "nhc"]
    assert probe.runs >= 3

    slurm.set(config="".join(f"{key} = {program}\n" for key, program in lines.items()))
    assert install(agent) == {}  # and the site's programs are not forgotten
    assert subprocess.call([lines["Epilog"]], env=ENV) == 4
    advice = nodevet("withdraw", "--config", agent.config).stderr
    assert f"set Prolog back to {agent.folder}/prolog.d/* and {last}; set Epilog back to {epilog}; " in advice

    shutil.rmtree(agent.folder / "hooks")  # as on a new node
    done = nodevet("slurm", "install", agent.folder / "hooks", "--config", agent.config)
    assert done.returncode == 2 and "copy it from another node" in done.stderr
    assert f"{lines['Prolog']} is missing on this node" in nodevet("doctor", "--config", agent.config).stdout


def test_a_job_that_exited_75_is_requeued_before_the_sites_epilog_can_hang(agent, slurm, probe):
    epilog = site_program(agent.folder / "site/epilog", "kill $PPID")  # as Slurm's time limit would
    slurm.set(config=f"Epilog = {epilog}\n", runs="7|COMPLETING|1|1|0|5|gpu017|7_3\n")
    subprocess.call([install(agent)["Epilog"]], env=ENV | {"SLURM_JOB_ID": "7", "SLURM_JOB_EXIT_CODE2": "75:0"})
    assert (agent.folder / "ran").exists()
    assert "scontrol requeue 7_3" in slurm.calls()


def test_enforcing_after_a_trial_adds_the_prologs_limit(agent, slurm, probe):
    slurm.set(config=f"Prolog = {agent.folder}/hooks/nodevet-prolog\n")
    assert install(agent)["PrologEpilogTimeout"] == "120"


def test_a_trial_replaces_nothing_if_slurm_cannot_be_read(agent, slurm, probe):
    agent.options["mode"] = "observe"
    agent.write()
    slurm.set(before="exit 1")
    assert install(agent) == {}


def test_a_sites_script_that_calls_our_hook_is_left_as_it_is(agent, slurm, probe):
    own = site_program(agent.folder / "site/prolog", f"{agent.folder}/hooks/nodevet-prolog || exit")
    slurm.set(config=f"Prolog = {own}\nPrologFlags = X11\nSchedulerParameters = bf_continue\n")
    lines = install(agent)
    assert not {"Prolog", "PrologEpilogTimeout"} & lines.keys()
    assert (lines["PrologFlags"], lines["SchedulerParameters"]) == ("X11,Alloc", "bf_continue,nohold_on_prolog_fail")


def test_replace_drops_the_sites_programs_but_not_in_a_trial(agent, slurm, probe):
    slurm.set(config="HealthCheckProgram = /usr/sbin/nhc\n")
    assert install(agent, "--replace")["HealthCheckProgram"] == f"{agent.folder}/hooks/nodevet-healthcheck"
    agent.options["mode"] = "observe"
    agent.write()
    assert nodevet("slurm", "install", agent.folder, "--config", agent.config, "--replace").returncode == 2

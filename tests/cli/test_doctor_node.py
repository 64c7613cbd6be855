"""`doctor --node`: what would run on another node."""

import json

import pytest
from agents import nodevet

SITE = """
[agent]
default_checks = false
root = "/host-that-only-the-nodes-have"
[slurm]
[checks.local]
kind = "disk_space"
path = "/local"
min_free = "500GiB"
[checks.trial]
kind = "script"
command = ["/only/on/the/nodes.sh"]
env = { TOKEN = "hunter2" }
hosts = "gpu[001-004]"
mode = "observe"
[checks.old]
kind = "nhc"
lines = ["gpu* || check_fs_mount_rw -f /a", "cpu* || check_hw_swap 0 0"]
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/small.toml").write_text('[checks.local]\nhosts = "cpu*"\nmin_free = "50GiB"\n')
    (file := tmp_path / "nodevet.toml").write_text(SITE)
    return file


def checks_on(node, config):
    done = nodevet("doctor", "--node", node, "--config", config, "--json")
    assert done.returncode == 0, done.stdout
    assert "hunter2" not in done.stdout
    return {check["name"].partition("-")[0]: check for check in json.loads(done.stdout)["checks"]}


def test_it_lists_each_nodes_own_checks_and_what_this_machine_lacks_is_no_problem(config):
    gpu, cpu = checks_on(" GPU003.example.org", config), checks_on("cpu1", config)
    assert (set(gpu), set(cpu)) == ({"local", "trial", "old.fs_mount_rw"}, {"local", "old.hw_swap"})
    assert (gpu["trial"]["mode"], gpu["local"]["mode"]) == ("observe", "enforce")
    assert (gpu["local"]["options"]["min_free"][:4], cpu["local"]["options"]["min_free"][:4]) == ("500 ", "50 G")


def test_the_name_stands_for_the_percent_n_and_a_fixed_name_is_pointed_out(tmp_path):
    (tmp_path / "gpu9.toml").write_text('[agent]\nnode = "gpu1"\n')
    done = nodevet("doctor", "--node", "gpu9", "--config", tmp_path / "%n.toml")
    assert done.returncode == 0 and "gpu9 would call itself gpu1" in done.stdout and "kernel_log" in done.stdout


@pytest.mark.parametrize("node", ["", "gpu[1-2]"])
def test_it_takes_one_name(config, node):
    done = nodevet("doctor", "--node", node, "--config", config)
    assert done.returncode == 2 and "not one node's name" in done.stderr

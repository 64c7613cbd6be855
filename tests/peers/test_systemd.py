"""systemd's own reading of our units."""

import pytest
from agents import nodevet
from peers.programs import program


@pytest.mark.parametrize("which", [(), ("--hub",)], ids=["agent", "hub"])
def test_systemd_finds_nothing_wrong_with_the_unit(sandbox, tmp_path, which):
    def complaints(text):
        (unit := tmp_path / "nodevet.service").write_text(text)
        done = sandbox.run(program("systemd-analyze"), "verify", unit)
        # It exits 0 on a line that it ignores, and also remarks on the machine's other units.
        return done.returncode, [line for line in done.stderr.splitlines() if "nodevet" in line]

    sandbox.tmpfs("/run")
    text = nodevet("init", "--systemd", *which).stdout
    assert complaints(text) == (0, [])
    assert complaints(text.replace("WatchdogSec", "WatchDog"))[1]

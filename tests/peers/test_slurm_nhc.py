"""`nodevet nhc` as a real Slurm's HealthCheckProgram would run it."""

from agents import NODEVET
from peers.slurm import new_cluster


def test_it_drains_and_resumes_under_nhcs_prefix_only(tmp_path):
    with new_cluster(1) as cluster:
        (node,) = cluster.boot(1, hooks=False)

        def nhc(line):
            (tmp_path / "nhc.conf").write_text(f"* || {line}\n")
            named = "env", f"SLURMD_NODENAME={node.name}"
            return cluster.attempt(*named, *NODEVET, "nhc", "-D", tmp_path, "-l", "-").returncode

        node.update("state=drain", "reason=NHC: left by the real one")
        assert nhc("die 3 'fan; state=resume'") == 3
        assert node.reason == "NHC: fan; state=resume"
        assert nhc("true") == 0
        node.is_in_service()

        node.update("state=drain", "reason=ADMIN SHUTDOWN")
        assert (nhc("false"), nhc("true"), node.reason) == (1, 0, "ADMIN SHUTDOWN")

"""`nodevet nhc` as a real Slurm's HealthCheckProgram would run it."""

from agents import NODEVET


def test_it_drains_and_resumes_under_nhcs_prefix_only(cluster, tmp_path):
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


def test_slurmd_runs_it_through_a_link_named_nhc(cluster, tmp_path):
    """With no PATH or terminal. The wrapper only stands in for /etc/nhc."""
    (tmp_path / "nhc").symlink_to(NODEVET[0])
    (tmp_path / "nhc.conf").write_text(f"* || check_file_test -e {tmp_path}/well\n* || check_cmd_status uname\n")
    (wrapper := tmp_path / "wrapper").write_text(f"#!/bin/sh\nexec {tmp_path}/nhc -D {tmp_path} -l {tmp_path}/log\n")
    wrapper.chmod(0o755)
    (node,) = cluster.boot(1, f"HealthCheckProgram={wrapper}", "HealthCheckInterval=2", hooks=False)
    node.is_drained("NHC: check_file_test:")
    (tmp_path / "well").touch()
    node.is_in_service()

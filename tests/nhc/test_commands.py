import pytest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("status -r 1 false", ""),
        ("status -r 3 true a", '0 (expected 3) returned by "true a".'),
        ("status 'echo a'", '127 returned by "echo a".'),
        ("status /etc/passwd", '126 returned by "/etc/passwd".'),
        ("status -t 31 true", "Command timeout 31 exceeds NHC timeout 30"),
        ("output -t 1 sleep 9", 'TIMEOUT after 1s for "sleep 9"; subprocess terminated.'),
        ("output -m 2 -m '!4' -e 'seq 3'", ""),
        ("output -m x -m a -m y echo a", '"x" failed to match "echo a" output (2/3 patterns failed).'),
        ("output -r 1 -m '!3' seq 4", '"3" matched at line 3 of "seq 4".'),
        ("output -m 1 -m '!3' -M one -M '%m %c %l %L %f' seq 4", "3 seq 4 3 3 %f."),
        ("output -m x", "Syntax error:  No command specified"),
        ("dmesg -m '!99999' -e 'seq 100000'", '"99999" matched at line 99999 of "seq 100000".'),
    ],
)
def test_verdicts(nhc, line, message):
    failures = nhc(f"check_cmd_{line}").failures
    assert [each.message for each in failures] == [f"check_cmd_{line.split()[0]}:  {message}"] * bool(message)


def test_the_lines_can_be_kept(nhc):
    assert nhc('check_cmd_output -O KEPT seq 3; die 1 "${KEPT[2]}"').failures[0].message == "3"


def test_output_beyond_the_limit_is_no_verdict(nhc, monkeypatch):
    monkeypatch.setattr("nodevet.nhc.builtins.commands.MAX_OUTPUT", 100)
    result = nhc("check_cmd_output -m 999 seq 999")
    assert result.unknowns
    assert not result.failures


def test_no_watchdog_is_no_ceiling(nhc):
    assert not nhc("check_cmd_status -t 5 true", TIMEOUT="0").failures


def test_gpu_monitors(nhc, tmp_path):
    (script := tmp_path / "monitor").write_text("exit $1\n")
    [failure] = nhc(
        "check_nvsmi_healthmon", NVIDIA_SMI_HEALTHMON="sh", NVIDIA_SMI_HEALTHMON_ARGS=f"{script} 9"
    ).failures
    assert failure.message == "check_nvsmi_healthmon:  sh:  NVIDIA driver not loaded"
    assert not nhc("check_nv_healthmon", NVIDIA_HEALTHMON="true").failures
    [failure] = nhc("check_nv_healthmon", NVIDIA_HEALTHMON="no-such-monitor").failures
    assert failure.message == "check_nv_healthmon:  no-such-monitor not found or not runnable."

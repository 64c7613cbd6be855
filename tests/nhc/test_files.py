"""The messages are those of NHC 1.4.3."""

import os

import pytest
from checks.parts import block, mount
from nhc.results import said


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("test -r -w -f -s -O /f '/a b' /link", ""),
        ("test -r -d /f /none", "-r /none returned 1."),
        ("test -! -L /link /f", ""),
        ("test -! -e -f /f", "-f /f returned 0."),
        ("test -rw /f", 'Syntax error:  Invalid/unsupported operator "-rw".'),
        ("contents /f 'beta two' backslash last '!/^x/'", ""),
        ("contents /f gamma '!beta*'", 'File "/f" line 2 matches "beta*".'),
        ("contents /f alpha gamma '!x'", 'File "/f" matched 2/3 patterns.  First failed match:  "gamma".'),
        (
            "contents /f '!last'",
            'File "/f" line 4 matches "last".  NHC skips that line, as no newline ends it. (warning)',
        ),
        ("contents /none x", 'File "/none" failed to match "x".'),
        ("contents /none '!x'", 'File "/none" reads as empty:  No such file or directory. (warning)'),
        (f"stat -m 0644 -M 444 -u {os.getuid()} -U ann -o 60 -N 60 /f", ""),
        ("stat -M 0111 /f", 'File "/f" has permissions 0644; should be at least 0111'),
        ("stat -n 60 /f", 'File "/f" mtime is not newer than 60s'),
        ("stat -U bob /f", 'File "/f" username is "ann"; should be "bob"'),
        ("stat /none", "stat(/none) returned 1:  No such file or directory"),
    ],
)
def test_files(nhc, machine, line, expected):
    machine.write("/f", "alpha\n  beta two \nback\\slash\nlast")
    machine.write("/a b", "x")
    machine.write("/etc/passwd", f"ann:x:{os.getuid()}:0::/:\n")
    machine.path("/link").symlink_to("f")
    os.utime(machine.path("/f"), (0, 0))
    assert said(nhc(f"check_file_{line}")) == expected


def test_a_real_device(nhc):
    found = said(nhc("check_file_stat -t 1 -T 5 /dev/null", root="/"))
    assert found == 'File "/dev/null" has device minor number 0x3; should be 5'


def test_a_file_that_hangs_is_named(nhc, machine):
    mount(machine, "/home", "nfs")
    block(machine, "/home/flag")
    [failure] = nhc("check_file_contents /home/flag ok", seconds=0.5).failures
    assert (failure.code, failure.subject, failure.shared) == ("mount-hung", "file:/home/flag", True)

"""The flags of the built-in checks, for both running and linting."""

import getopt
from collections.abc import Sequence

from nodevet.errors import BadInput

MOUNTS = ("check_fs_mount", "check_fs_mount_rw", "check_fs_mount_ro")
OFFENDERS = ("check_ps_cpu", "check_ps_mem", "check_ps_physmem", "check_ps_time")
USERS = ("check_ps_unauth_users", "check_ps_userproc_lineage")
LETTERS = {  # as `getopts` takes them
    **dict.fromkeys(MOUNTS, "0rs:t:o:O:e:E:f:F:"),
    **dict.fromkeys(OFFENDERS, "0AafklKsm:u:r:e:"),
    **dict.fromkeys(USERS, "c:u:n:p:"),
    **dict.fromkeys(("check_cmd_output", "check_cmd_dmesg"), "t:r:m:M:e:C:O:"),
    "check_cmd_status": "t:r:",
    "check_dmi_data_match": "h:t:n!",
    "check_file_stat": "u:g:U:G:m:M:t:T:d:D:n:o:N:O:",
    "check_net_ping": "I:W:c:i:s:t:w:",
    "check_net_socket": "0a!n:p:l:r:s:t:u:d:e:E:",
    "check_ps_service": "0fu:d:m:Srce:skE:vV",
}


def parse_flags(name: str, args: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Reads a built-in's arguments as `getopts` does: the letters with their values, in order, and the other words."""
    try:
        found, rest = getopt.getopt([*args], LETTERS[name])
    except getopt.GetoptError as error:
        raise BadInput(str(error)) from None
    return [(flag[1], value) for flag, value in found], rest

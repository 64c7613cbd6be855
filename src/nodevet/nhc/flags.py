"""The flags of the built-in checks, as `getopts` spells them, for both running and linting."""

MOUNTS = ("check_fs_mount", "check_fs_mount_rw", "check_fs_mount_ro")
OFFENDERS = ("check_ps_cpu", "check_ps_mem", "check_ps_physmem", "check_ps_time")
LETTERS = {
    **dict.fromkeys(MOUNTS, "0rs:t:o:O:e:E:f:F:"),
    **dict.fromkeys(OFFENDERS, "0AafklKsm:u:r:e:"),
    **dict.fromkeys(("check_ps_unauth_users", "check_ps_userproc_lineage"), "c:u:n:p:"),
    **dict.fromkeys(("check_cmd_output", "check_cmd_dmesg"), "t:r:m:M:e:C:O:"),
    "check_cmd_status": "t:r:",
    "check_dmi_data_match": "h:t:n!",
    "check_file_stat": "u:g:U:G:m:M:t:T:d:D:n:o:N:O:",
    "check_net_ping": "I:W:c:i:s:t:w:",
    "check_net_socket": "0a!n:p:l:r:s:t:u:d:e:E:",
    "check_ps_service": "0fu:d:m:Srce:skE:vV",
}

"""NHC's built-in checks, and the helper functions that sites' scripts call. A module is imported when needed."""

import importlib
from collections.abc import Awaitable, Callable

from nodevet.nhc.call import BuiltinCall

_MODULES = {
    "hardware": """check_hw_cpuinfo check_hw_physmem check_hw_swap check_hw_mem check_hw_physmem_free check_hw_swap_free
        check_hw_mem_free check_hw_ib check_hw_eth check_hw_mcelog nhc_hw_gather_data""",
    "dmi": "check_dmi_data_match check_dmi_raw_data_match",
    "mounts": "check_fs_mount check_fs_mount_rw check_fs_mount_ro nhc_fs_mounts_gather_data",
    "space": "check_fs_size check_fs_inodes check_fs_free check_fs_ifree check_fs_used check_fs_iused",
    "files": "check_file_test check_file_contents check_file_stat",
    "services": "check_ps_service check_ps_daemon check_ps_blacklist",
    "usage": """check_ps_loadavg check_ps_cpu check_ps_mem check_ps_physmem check_ps_time check_ps_kswapd
        nhc_ps_gather_data""",
    "users": "check_ps_unauth_users check_ps_userproc_lineage",
    "commands": "check_cmd_status check_cmd_output check_cmd_dmesg check_nv_healthmon check_nvsmi_healthmon",
    "network": "check_net_ping check_net_socket",
    "helpers": """mcheck mcheck_glob mcheck_regexp mcheck_range nhc_common_parse_size nhc_common_unparse_size
        nhc_common_parse_count nhc_common_unparse_count""",
}
NAMES = {name: module for module, names in _MODULES.items() for name in names.split()}


def named(name: str) -> Callable[[BuiltinCall], Awaitable[None]]:
    module = importlib.import_module(f"{__name__}.{NAMES[name]}")
    found: Callable[[BuiltinCall], Awaitable[None]] = getattr(module, name)
    return found

"""Becomes another user and runs a program: `as_user.py USER KEPT,VARIABLES PROGRAM ARGUMENT...`.

It runs by path in a child, because looking up a name can hang.
"""

import os
import pwd
import sys

# The user controls the program, and so could read any secret in root's environment.
_KEPT_NAMES = ("PATH", "LD_LIBRARY_PATH", "LANG", "TMPDIR", "VIRTUAL_ENV", "CONDA_PREFIX")
_KEPT_PREFIXES = (
    "PYTHON",
    "PYTORCH_",
    "TORCH_",
    "CUDA_",
    "NVIDIA_",
    "NCCL_",
    "GLOO_",
    "HIP_",
    "HSA_",
    "ROCM_",
    "ROCR_",
)


def main(user: str, kept: str, *argv: str) -> None:
    try:
        account = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except (KeyError, OverflowError):
        sys.exit(os.EX_NOUSER)
    names = {*_KEPT_NAMES, *kept.split(",")}
    env = {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    env |= {name: value for name, value in os.environ.items() if name in names or name.startswith(_KEPT_PREFIXES)}
    try:
        os.initgroups(account.pw_name, account.pw_gid)
        os.setgid(account.pw_gid)
        os.setuid(account.pw_uid)
        os.execve(argv[0], argv, env)
    except OSError as error:
        sys.exit(f"cannot run it as {user}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])

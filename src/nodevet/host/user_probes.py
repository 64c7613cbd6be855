"""Probes of users and groups. They run in the probe child.

Each looks in the host's own `passwd` or `group` file first, and then asks the name service, which can hang.
"""

import grp
import pwd


def find_user_id(passwd: str, name: str) -> int | None:
    try:
        uid = next((number for each, number in _read_accounts(passwd) if each == name), None)
        return pwd.getpwnam(name).pw_uid if uid is None else uid
    except KeyError:
        return None


def account_names(table: str, numbers: list[int]) -> dict[int, str]:
    """The names of those users, or groups, that have one."""
    known = {number: name for name, number in reversed(_read_accounts(table))}
    ask_service = grp.getgrgid if table.endswith("group") else pwd.getpwuid
    names = {}
    for number in numbers:
        try:
            names[number] = known.get(number) or str(ask_service(number)[0])
        except KeyError:
            continue
    return names


def account_name(table: str, number: int) -> str:
    """The name of a user or group, as `stat` prints it."""
    return account_names(table, [number]).get(number, "UNKNOWN")


def _read_accounts(table: str) -> list[tuple[str, int]]:
    try:
        with open(table, errors="replace") as file:
            rows = [line.rstrip("\n").split(":") for line in file]
    except OSError:
        return []
    return [(row[0], int(row[2])) for row in rows if len(row) > 2 and row[2].isdecimal()]

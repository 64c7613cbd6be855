"""Prints the documented keys of each configuration table.

It gives a command one table with an unknown key, and notes the struct that the command compared it with. So it names no
class. It runs as a process of its own, since a command may change signal handlers and the log.
"""

import enum
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import manual
import msgspec

OF_THE_AGENT = ("agent", "metrics", "repair", "tls", "fleet", "notify", "slurm", "kubernetes")
UNKNOWN_KEY = "no_such_key = 1\n"


def fields_of(command, table, **other_files):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in {"nodevet": table, **other_files}.items():
            Path(folder, f"{name}.toml").write_text(text + UNKNOWN_KEY * (name != "nodevet" or not other_files))
        sys.argv = ["nodevet", command, "--config", f"{folder}/nodevet.toml"]
        with mock.patch("msgspec.structs.fields", wraps=msgspec.structs.fields) as fields:
            try:
                entry_points(group="console_scripts")["nodevet"].load()()
            except SystemExit as end:
                assert end.code == 2, table
    return {field.name: field for field in msgspec.structs.fields(fields.call_args.args[0])}


def tables():
    for name in OF_THE_AGENT:
        yield name, fields_of("check", f"[{name}]\n")
    with_rules = '[checks.kernel]\nrules = ["rules.toml"]\n'
    yield "rules.*", fields_of("check", with_rules, rules="[rules.oom]\n")
    yield "xids.*", fields_of("check", with_rules, rules="[xids.79]\n")
    common = manual.sections("checks")["Options of every kind"]
    for kind in manual.kinds():
        fields = fields_of("check", f'[checks.mine]\nkind = "{kind}"\n')
        yield "checks.*", {key: field for key, field in fields.items() if f"| `{key}` |" in common}
        yield f"checks.*({kind})", {key: field for key, field in fields.items() if f"| `{key}` |" not in common}
    yield "hub", fields_of("hub", "[hub]\n")


def choices(annotation):
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    inner = getattr(annotation, "__args__", ())
    return [word for each in inner for word in ([each] if isinstance(each, str) else choices(each))]


if __name__ == "__main__":
    for table, fields in tables():
        print(f"[{table}]")
        for key in fields.keys() & manual.words():
            print(f"[{table}] {key}{' (required)' * fields[key].required}")
            for word in manual.words().intersection(choices(fields[key].type)):
                print(f"[{table}] {key} = {word}")

"""The lines that `slurm install` prints for slurm.conf. They keep whatever the site has set already."""

from collections.abc import Mapping

from nodevet.api.gate import NODE_AT_FAULT
from nodevet.schedulers.slurm import install, state

PROLOG_LIMIT = 120  # seconds
PROLOG_LIMIT_WITH_POWER_SAVING = 420  # a job waits in the Prolog for its node, and `boot_grace` is five minutes
_TO_ADD = {"PrologFlags": "Alloc", "SchedulerParameters": "nohold_on_prolog_fail"}


def write(programs: Mapping[str, str], config: Mapping[str, str] | None, *, observing: bool) -> str:
    """`programs` is what `install` returned. `config` is Slurm's, or None if it could not be read."""
    hooks = [line for key, program in programs.items() for line in _program_lines(key, program, config or {})]
    hooks += [f"# {key} runs our hook already." for key in install.KEYS.values() if key not in programs]
    hooks += _health_check_lines(config or {})
    enforcing = _enforcing_lines(config)
    if observing and config is None:
        lines = ["# A trial needs none of these, and they would replace any programs that you have:"]
        lines += map(_commented_out, hooks + enforcing)
    elif observing and enforcing:
        lines = [*hooks, "# Add these only when you enforce:", *map(_commented_out, enforcing)]
    else:
        lines = hooks + enforcing
    return "".join(f"{line}\n" for line in lines)


def _program_lines(key: str, program: str, config: Mapping[str, str]) -> list[str]:
    site = ", ".join(install.programs_of(config, key)) if program.endswith(install.WITH_SITE) else ""
    return [f"# In place of your {key}, which this runs too: {site}"] * bool(site) + [f"{key}={program}"]


def _health_check_lines(config: Mapping[str, str]) -> list[str]:
    if config.get("healthcheckprogram"):  # the site's program keeps its timetable
        return []
    return ["HealthCheckInterval=300", "HealthCheckNodeState=ANY"]


def _enforcing_lines(config: Mapping[str, str] | None) -> list[str]:
    if config is None:
        added = [f"{key}={value}" for key, value in _TO_ADD.items()]
        return [f"PrologEpilogTimeout={PROLOG_LIMIT}", "# Add these two to what the keys hold already:", *added]
    lines, programs = [], install.programs_of(config, "Prolog") + install.programs_of(config, "Epilog")
    if all(map(install.is_plain_hook, programs)) and not (state.number_in(config, state.prolog_limit_key(config))):
        # A limit would end the site's own programs too, and we don't know how long they take.
        limit = PROLOG_LIMIT_WITH_POWER_SAVING if state.saves_power(config) else PROLOG_LIMIT
        lines.append(f"PrologEpilogTimeout={limit}")
    for key, value in _TO_ADD.items():
        held = [*filter(None, config.get(key.lower(), "").split(","))]
        if value.lower() not in map(str.lower, held):
            lines.append(f"{key}={','.join([*held, value])}")
    if state.includes_code(config.get("requeueexit", ""), NODE_AT_FAULT):
        lines.append(f"# Take {NODE_AT_FAULT} out of RequeueExit: the Epilog requeues such a job, and not for ever.")
    return lines


def _commented_out(line: str) -> str:
    return line if line.startswith("#") else f"#{line}"

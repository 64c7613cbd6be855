"""Floods of what stops no work, each past the agent's limit for it. One storm is one injection."""

WARNINGS = [{"outcome": "warn", "subject": f"service:s{n}", "code": "storm", "message": "odd"} for n in range(300)]
LINES = [f"Out of memory: Killed process {n + 1} (python) total-vm:9000kB" for n in range(4500)]


def script_storm(rig, dice, serial):
    rig.noise.finds(*WARNINGS)
    rig.run_check("noise")  # the first try of its `fail_after`


def log_storm(rig, dice, serial):
    rig.kernel_says(*LINES)


ALL = [script_storm, log_storm]

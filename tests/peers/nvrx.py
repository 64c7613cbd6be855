"""The NVRx releases that have a health client. Each reads the reply in its own way."""

from peers.programs import PEERS, program
from peers.sandbox import OWN_PROCESSES

RELEASES = ("0.6.0", "0.7.0", "0.7.1")


def python(release):
    """The start of a command that runs Python with that release."""
    return *OWN_PROCESSES, "env", f"PYTHONPATH={PEERS}/nvrx/{release}", program("nvrx/venv/bin/python")


def launcher(release):
    # Not `python -m`, which loads the launcher twice and never calls the service.
    return *python(release), program(f"nvrx/{release}/bin/ft_launcher")

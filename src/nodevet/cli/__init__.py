"""The command line. This file runs once for every job, so it imports only what the command needs."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["gate"]:
        from nodevet.cli.fast import gate

        if (status := gate(sys.argv[2:])) is not None:
            sys.exit(status)
    from nodevet.cli.app import run

    run()

"""Guards a job on all its nodes. A `NodeGuard` on each node answers the guard that runs the command."""

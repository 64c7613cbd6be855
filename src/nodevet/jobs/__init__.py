"""Guards one job, for any scheduler. `command`, `environment` and `run` load for every job, and must stay light."""

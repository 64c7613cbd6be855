"""HyperQueue: a wrapper for its worker, and a guard for each task. `guard` loads for every task, so stays light."""

"""Ray: a supervisor for each worker, a guard for tasks, and a node provider for the autoscaler.

The agent never imports Ray. Guarded tasks import this package, so it imports nothing.
"""

"""Ray: a supervisor for each worker, and a node provider for the autoscaler. The agent never imports Ray."""

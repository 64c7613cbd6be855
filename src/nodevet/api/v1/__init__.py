"""The gRPC protocols of the agent and the hub."""

ASK_CAP = "ask-cap"  # the verb of an order which says that the hub's `capped` has changed

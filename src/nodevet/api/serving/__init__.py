"""The serving code that the agent and the hub share: sockets, connections, callers and gRPC."""

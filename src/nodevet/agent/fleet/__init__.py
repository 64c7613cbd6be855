"""The agent's link to a hub. Only an operator's order from the hub can change the verdict."""

"""The agent's link to a hub. Nothing here can change the verdict, but an operator's order."""

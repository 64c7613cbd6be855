"""Notifications through apprise and webhooks, for the hub and for an agent that has none."""

REFUSED = "it refuses this notification"  # how the sender's answer begins, where trying again is no use

"""Notifications through apprise and webhooks, for the hub and for an agent that has none."""

"""The fault campaign: see docs/campaign.md."""

SABOTAGE = "trusting", "jumpy", "blind", "meddling", "reckless", "stuttering"

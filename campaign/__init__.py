"""The fault campaign: see docs/develop/campaign.md."""

SABOTAGE = "trusting", "jumpy", "blind", "meddling", "reckless", "stuttering"

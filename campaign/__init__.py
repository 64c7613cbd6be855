"""The fault campaign: see docs/campaign.md."""

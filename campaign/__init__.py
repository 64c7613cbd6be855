"""The fault campaign: see docs/develop/campaign.md."""

# Each sabotage, and the program that it patches.
SABOTAGE = {
    **dict.fromkeys(("trusting", "jumpy", "blind", "meddling", "reckless", "stuttering"), "agent"),
    **dict.fromkeys(("hasty", "swamped", "forgetful", "gullible", "pardoning", "unreserved"), "agent"),
    **dict.fromkeys(("overzealous", "impatient", "stubborn"), "agent"),
    "nearsighted": "guard",
    "uncapped": "hub",
    "heedless": "hub",
}

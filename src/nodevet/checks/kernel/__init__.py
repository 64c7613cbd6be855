"""Reads kernel logs: `lines` takes the formats apart, and `interpreter` judges each message by the `rules`."""

"""Finds nodes that keep failing. `count_events` counts as events arrive, and `Ranker` judges the counts."""

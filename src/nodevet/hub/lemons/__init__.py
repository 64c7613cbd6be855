"""Finds nodes that keep failing. `count_events` counts as events arrive, and `Ranker` judges the counts."""

from nodevet.hub.lemons.ranker import Ranker
from nodevet.hub.lemons.tallies import count_events

__all__ = ["Ranker", "count_events"]

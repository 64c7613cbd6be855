"""Nodes that keep failing. `count_events` counts as events arrive; `Ranker` judges the counts, and only advises."""

from nodevet.hub.lemons.ranker import Ranker
from nodevet.hub.lemons.tallies import count_events

__all__ = ["Ranker", "count_events"]

"""Nodes that keep failing. `tally` counts as events arrive; `ranking` judges the counts, and only advises."""

from nodevet.hub.lemons.cache import Ranker, ranking
from nodevet.hub.lemons.tallies import tally

__all__ = ["Ranker", "ranking", "tally"]

"""Nodes that keep failing. `tally` counts as events arrive; `Ranker` judges the counts, and only advises."""

from nodevet.hub.lemons.ranker import Ranker
from nodevet.hub.lemons.tallies import tally

__all__ = ["Ranker", "tally"]

"""Reads TOML into each part's own options."""

from nodevet.config.document import Document, Table
from nodevet.config.options import OptionError, decode, suggest
from nodevet.config.units import Amount, Duration, Size

__all__ = ["Amount", "Document", "Duration", "OptionError", "Size", "Table", "decode", "suggest"]

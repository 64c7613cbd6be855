"""Reads TOML into each part's own options."""

from importlib import import_module
from typing import TYPE_CHECKING

from nodevet.config.units import Duration, Size

__all__ = ["Amount", "Document", "Duration", "OptionError", "Size", "Table", "decode", "suggest"]

# These modules load when one of their names is first asked for, since `nodevet nhc` has no time for msgspec.
_ON_DEMAND = ("amount", "document", "options")

if TYPE_CHECKING:
    from nodevet.config.amount import Amount
    from nodevet.config.document import Document, Table
    from nodevet.config.options import OptionError, decode, suggest
else:

    def __getattr__(name):
        for module in _ON_DEMAND if name in __all__ else ():
            if name in (names := vars(import_module(f"{__name__}.{module}"))):
                return globals().setdefault(name, names[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

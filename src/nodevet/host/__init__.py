"""The only code that reads the machine. Each module beside `view` parses one source."""

from nodevet.host.children import Hung
from nodevet.host.view import Host, Unreadable

__all__ = ["Host", "Hung", "Unreadable"]

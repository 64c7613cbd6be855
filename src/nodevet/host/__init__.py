"""The only code that reads the machine. Each module beside `view` parses one source."""

from nodevet.host.view import Host, Unreadable
from nodevet.runtime.children import Hung

__all__ = ["Host", "Hung", "Unreadable"]

"""The only code that reads the machine.

`view` has `Host`. The `*_probes` modules hold the functions that can hang, and `probe_pool` runs those in a child. Most
other modules each parse one source.
"""

from nodevet.host.view import Host, Unreadable
from nodevet.runtime.children import Hung

__all__ = ["Host", "Hung", "Unreadable"]

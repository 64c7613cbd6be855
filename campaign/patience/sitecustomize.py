"""Lengthens a wait that a busy machine can outlast. $CAMPAIGN_PATIENCE is `module:NAME=seconds`."""

import os
import sys

module, _, setting = os.environ["CAMPAIGN_PATIENCE"].partition(":")
name, _, seconds = setting.partition("=")
try:
    __import__(module)
    getattr(sys.modules[module], name)
except Exception as error:  # Python would carry on, and the campaign would then fail only now and then
    print(f"Traceback: cannot lengthen {module}.{name}: {error!r}", file=sys.stderr, flush=True)
    os._exit(70)
setattr(sys.modules[module], name, float(seconds))

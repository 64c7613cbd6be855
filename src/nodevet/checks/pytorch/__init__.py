"""The kind `pytorch`."""

"""Kubernetes: the Node object follows the verdict, and a device plugin follows each GPU."""

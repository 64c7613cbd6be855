"""The kubelet's side: the device plugin, and which pod holds which GPU."""

"""The parts of the kubelet's protocols that we use."""

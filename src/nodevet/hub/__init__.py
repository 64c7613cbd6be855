"""The optional fleet service: it finds silent nodes, limits disruption, and shows the whole fleet."""

"""NVIDIA's management library, kept in a child: its calls take no timeout, and being attached blocks a reset."""

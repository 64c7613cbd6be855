"""The hub's listeners. Each endpoint serves gRPC, the JSON API, the page and the metrics."""

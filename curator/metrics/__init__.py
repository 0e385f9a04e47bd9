"""Metrics of a CM and of its confidence, as pure functions of arrays."""

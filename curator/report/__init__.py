"""The HTML report, and the figures of `evaluate` and `simulate`."""

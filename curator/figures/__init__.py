"""Matplotlib figures of results: learning curves, estimators and timelines."""

"""Adapters for models that users already have."""

"""Presets for `curator init`, and in `sets/` the recipes for `curator assemble`."""

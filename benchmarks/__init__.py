"""Measurements behind docs/benchmarks.md. They read the reference data in place, from CURATOR_SHARED."""
